// How a pass of attention is divided among blocks and threads.
//
// In every pass a warpgroup owns one tile of rows, and meets the other side's tiles one after another. The forward
// pass and the queries' gradient own queries and meet keys. The gradients of keys and values own keys and meet queries.
// No two blocks write the same output, so every pass is deterministic.
#pragma once

#include "cuda/attention/mask.cuh"

namespace fuselab::attention {

enum class Owns { kQueries, kKeys };

// A thread's part of a warpgroup's 64 x kColumns matrix, in wgmma's order: two rows, and two columns of every eight.
template <int kColumns>
struct Fragment {
  static constexpr int kCount = kColumns / 2;
  float value[kCount];

  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};
using Scores = Fragment<kTileRows>;

__device__ constexpr int side_of(int i) { return i / 2 % 2; }  // which of the thread's two rows
__device__ inline int row_of(int side) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * side; }
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }
__device__ constexpr int past_first_column(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int column_of(int i) { return first_column() + past_first_column(i); }

// Four neighbouring lanes share a row.
__device__ inline float max_over_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

template <class T>
__device__ T sum_over_row(T value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// The operands of a pass. It meets a tile of `met[0]` and then one of `met[1]`, and `own[i]` is what multiplies
// `met[i]`.
template <int kDepth>
struct Arguments {
  Attention attention;
  SplitOperand<kDepth> own[2], met[2];
  const int* is_wide;
  MaskMap mask_map;
};

// One warpgroup's work.
template <Owns kOwns>
struct Work {
  const Attention& a;
  const MaskMap& map;
  int head, own_tile;
  int first_met, end_met;   // the range of tiles that a causal mask leaves to its block
  const Masking* maskings;  // of its head

  __device__ Work(const Attention& a, const MaskMap& map, int warpgroup) : a(a), map(map) {
    const int blocks = tiles_for(kOwns == Owns::kQueries ? a.query.length : a.key.length) / kWarpgroups;  // of a head

    // Heads run in bands of about two waves, so that their tiles are found in L2. Within a band the blocks that a
    // causal mask leaves the most work start first.
    const int band = max(1, 256 / blocks), first_head = blockIdx.x / (band * blocks) * band;
    const int within = blockIdx.x - first_head * blocks, width = min(band, a.batch * a.heads - first_head);
    const int rank = within / width;
    head = first_head + within % width;
    maskings = map.of_head(head, a.heads);

    const int first_own = (kOwns == Owns::kQueries ? blocks - 1 - rank : rank) * kWarpgroups;
    own_tile = first_own + warpgroup;
    first_met = a.is_causal && kOwns == Owns::kKeys ? first_own : 0;
    end_met = ceil_div(met_length(), kTileRows);
    if (a.is_causal && kOwns == Owns::kQueries) end_met = min(end_met, first_own + kWarpgroups);
  }

  __device__ int met_length() const { return kOwns == Owns::kQueries ? a.key.length : a.query.length; }

  // Whether a causal mask hides all of a pair of tiles.
  __device__ bool is_future(int own, int met) const {
    return a.is_causal && (kOwns == Owns::kQueries ? met > own : own > met);
  }

  __device__ Masking masking(int own, int met) const {
    if (is_future(own, met)) return Masking::kWhole;
    if (!map.entries) return Masking::kNone;
    const int queries = kOwns == Owns::kQueries ? own : met, keys = kOwns == Owns::kQueries ? met : own;
    return maskings[int64_t{queries} * map.query_stride + keys];
  }

  // Whether either warpgroup of the block meets that tile.
  __device__ bool block_meets(int tile) const {
    return masking(own_tile, tile) != Masking::kWhole || masking(own_tile ^ 1, tile) != Masking::kWhole;
  }

  __device__ int own_row(int side) const { return own_tile * kTileRows + row_of(side); }

  // Adds the mask to the scores with that tile, and sets those past the diagonal or the other side's edge to -inf.
  __device__ __forceinline__ void mask(Scores& scores, int tile, Masking masking) const {
    const int inside = met_length() - tile * kTileRows;
    if (masking != Masking::kNone) add_mask(scores, tile, inside - first_column());
    const bool is_diagonal = a.is_causal && tile == own_tile;
    if (!is_diagonal && inside >= kTileRows) return;

    int first[2], end[2];  // of the columns that each row sees, counted from this thread's first
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      first[side] = (is_diagonal && kOwns == Owns::kKeys ? row_of(side) : 0) - first_column();
      end[side] = (is_diagonal && kOwns == Owns::kQueries ? min(inside, row_of(side) + 1) : inside) - first_column();
    }
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i)
      if (past_first_column(i) < first[side_of(i)] || past_first_column(i) >= end[side_of(i)]) scores[i] = -INFINITY;
  }

  // Writes the owned rows of a result, each times its factor.
  template <int kDepth>
  __device__ __forceinline__ void store(const Heads& to, const Fragment<kDepth>& sums, const float (&factor)[2]) const {
    float* first_row = first_row_of(to, head, a.heads);
#pragma unroll
    for (int i = 0; i < sums.kCount; i += 2) {
      const int side = side_of(i), row = own_row(side);
      const float2 pair{sums[i] * factor[side], sums[i + 1] * factor[side]};
      if (row < to.length && column_of(i) < to.depth)
        *reinterpret_cast<float2*>(first_row + row * to.row_stride + column_of(i)) = pair;
    }
  }

 private:
  // `inside` counts the columns from this thread's first to the edge.
  __device__ __forceinline__ void add_mask(Scores& scores, int tile, int inside) const {
    constexpr bool kOwnsQueries = kOwns == Owns::kQueries;
    const int own_length = kOwnsQueries ? a.query.length : a.key.length;
    const int64_t own_stride = kOwnsQueries ? a.mask.row_stride : 1, met_stride = kOwnsQueries ? 1 : a.mask.row_stride;
    const float* corner = first_row_of(a.mask, head, a.heads) + (tile * kTileRows + first_column()) * met_stride;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float* from = corner + min(own_row(side), own_length - 1) * own_stride;
#pragma unroll
      for (int i = 2 * side; i < Scores::kCount; i += 4, from += 8 * met_stride) {
        asm volatile("" : "+l"(from));  // or every address would be worked out before the loop over tiles, and spill
        if (past_first_column(i) < inside) scores[i] += __ldg(from);
        if (past_first_column(i + 1) < inside) scores[i + 1] += __ldg(from + met_stride);
      }
    }
  }
};

}  // namespace fuselab::attention
