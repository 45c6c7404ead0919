// A map of the mask with one entry for each pair of tiles. Most masks are causal, or pad, so the passes can skip most
// of the pairs or need not read the mask in them.
#pragma once

#include "cuda/attention/tiles.cuh"

namespace fuselab::attention {

constexpr float kLog2E = 1.44269504f;

// As in PyTorch's kernel, a score counts as -inf if it is near float's lowest, which many masks use in place of -inf.
__device__ inline bool is_masked_out(float score) { return score * kLog2E == -INFINITY; }

enum class Masking : char { kNone, kPartial, kWhole };

struct MaskMap {
  const Masking* entries;  // null without a mask
  int64_t batch_stride, head_stride;
  int query_stride;  // each is 0 where the mask repeats

  __device__ const Masking* of_head(int head, int heads) const {
    return entries + head / heads * batch_stride + head % heads * head_stride;
  }
};

// Allocates the map, and launches the kernel that fills it. It covers as many tiles as the operands have.
MaskMap map_mask(const Attention& attention, const Context& context);

}  // namespace fuselab::attention
