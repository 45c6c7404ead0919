// Split-K: where there are too few tiles to fill the GPU, several blocks each sum a range of one tile's columns.
#pragma once

#include "cuda/tuned/fragment.cuh"

namespace fuselab::tuned {

// Each split's partial sums, and a counter for each warp of a tile. The counters start at zero.
struct SplitKWorkspace {
  float* sums;    // [tile, k_split, value, thread]
  int* counters;  // [tile, warp]
  int k_splits;

  __host__ __device__ static constexpr int floats_each(int tile_rows) { return tile_rows / 2 * 32 * kConsumerWarps; }
};

// Stores this split's sums. The warp that arrives last adds up all splits and returns true. It adds them in a fixed
// order, so the result is deterministic.
template <int kRows>
__device__ __forceinline__ bool reduce_split_k(Fragment<kRows>& f, const SplitKWorkspace& workspace, const Work& work) {
  const int k_splits = workspace.k_splits;
  constexpr int kThreads = 32 * kConsumerWarps, kCount = Fragment<kRows>::kCount;
  const auto sums_of = [&](int k_split) {
    return reinterpret_cast<float2*>(workspace.sums +
                                     (work.tile * k_splits + k_split) * SplitKWorkspace::floats_each(kRows)) +
           threadIdx.x;
  };
  float2* mine = sums_of(work.k_split);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) __stcg(mine + i / 2 * kThreads, make_float2(f.value[i], f.value[i + 1]));
  __threadfence();
  __syncwarp();
  int earlier = 0;
  if (threadIdx.x % 32 == 0) earlier = atomicAdd(workspace.counters + work.tile * kConsumerWarps + threadIdx.x / 32, 1);
  if (__shfl_sync(kAllLanes, earlier, 0) != k_splits - 1) return false;
  __threadfence();

  f = {};
#pragma unroll(128 / kRows)
  for (int k_split = 0; k_split < k_splits; ++k_split) {
    const float2* theirs = sums_of(k_split);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 two = __ldcg(theirs + i / 2 * kThreads);
      f.value[i] += two.x, f.value[i + 1] += two.y;
    }
  }
  return true;
}

}  // namespace fuselab::tuned
