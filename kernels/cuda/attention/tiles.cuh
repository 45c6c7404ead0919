// An operand of attention after splitting: tiles of 64 rows in fp16 halves, with one scale a row.
//
// A tile lies in global memory just as wgmma wants it in shared memory, so one bulk copy fetches it. It is the high
// halves and then the low ones. Each is a panel for every 64 columns, whose rows of 128 bytes are swizzled.
// Rows and columns past the tensor's edge are zeros.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/common/device.cuh"

namespace fuselab::attention {

constexpr int kTileRows = 64;
constexpr int kPanelColumns = 64, kPanelBytes = kTileRows * kPanelColumns * 2;
constexpr int kWarpgroups = 2;  // that compute in a block. Each owns one tile

// The number of tiles for that many rows, in whole blocks.
__host__ __device__ constexpr int tiles_for(int rows) { return ceil_div(rows, kWarpgroups * kTileRows) * kWarpgroups; }

// kDepth is the head size, rounded up to whole panels.
template <int kDepth>
struct TileOfHalves {
  static constexpr int kPanels = kDepth / kPanelColumns, kHalfBytes = kPanels * kPanelBytes;
  char bytes[2 * kHalfBytes];
};

// What travels with a tile, for each of its rows.
struct alignas(16) RowNotes {
  float down[kTileRows];  // undoes the row's scale
  // The pass for the queries' gradient writes the other two, for the pass that follows it.
  // A query's probabilities are exp(score - offset) * factor. The offset of an output's gradient is its dot with it.
  float offset[kTileRows], factor[kTileRows];
};

// `head` counts through the batch: it is the sample times the number of heads, plus the head.
__device__ inline float* first_row_of(const Heads& tensor, int head, int heads) {
  return tensor.data + head / heads * tensor.batch_stride + head % heads * tensor.head_stride;
}

template <int kDepth>
struct SplitOperand {
  Heads source;
  TileOfHalves<kDepth>* halves;  // [batch * heads, tiles]
  RowNotes* notes;               // the same
  int tiles;                     // of one head

  __device__ int64_t index_of(int head, int tile) const { return int64_t{head} * tiles + tile; }
};

template <int kDepth>
struct SplitOperands {
  SplitOperand<kDepth> query, key, value, grad_output;
  int* is_wide;  // for each head: whether it has values that fp16 halves would not keep
};

// Allocates the tiles, and launches the kernel that fills them. `grad_output` is split if there is one.
template <int kDepth>
SplitOperands<kDepth> split_operands(const Attention& attention, const Context& context);

}  // namespace fuselab::attention
