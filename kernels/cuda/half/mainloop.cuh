// A consumer warpgroup's work in half types: it multiplies a tile, adds the bias, and hands z to the epilogue's warps.
#pragma once

#include "cuda/half/layout.cuh"
#include "cuda/half/wgmma.cuh"

namespace fuselab::halves {

template <int kRows, class T, bool kXTransposed, bool kWeightTransposed>
struct MainLoop {
  using L = Layout<kRows>;
  typename L::Stages stages;
  Strips strips;
  const int cluster;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int panel = warp / 4;  // of the weight, which is this warpgroup's

  // The tile is transposed. A thread has two columns of z that are 8 apart, and two of every eight rows.
  float sums[kRows / 2];

  __device__ int column_in_panel(int which) const { return warp % 4 * 16 + lane / 4 + 8 * which; }

  // Starts the product of 16 columns. A wgmma of over 128 rows would need more registers than a block of this many
  // threads may start with, so a taller tile takes two.
  __device__ __forceinline__ void start_product(uint32_t weight, uint32_t x, bool adds) {
    constexpr int kUpper = at_most(kRows, 128), kLower = kRows - kUpper;
    ptx::wgmma_of_halves<T, kUpper / 2, kWeightTransposed, kXTransposed>(sums, weight, x, adds);
    if constexpr (kLower > 0) {
      const uint32_t lower = x + kUpper / Panel::kSide * Panel::kBytes / 16;
      ptx::wgmma_of_halves<T, kLower / 2, kWeightTransposed, kXTransposed>(sums + kUpper / 2, weight, lower, adds);
    }
  }

  // A warpgroup waits for each step's products before it starts the next, and the other one fills that gap. A stage is
  // then released as early as can be, which counts where only three fit.
  __device__ __forceinline__ void multiply(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t weight = stages.buffer() + panel * Panel::kBytes, x = stages.buffer() + L::kXAt;
      stages.wait_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int j = 0; j < kDepth / 16; ++j)
        start_product(Panel::descriptor<kWeightTransposed>(weight, j), Panel::descriptor<kXTransposed>(x, j),
                      /*adds=*/step + j > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>(sums);
      if (lane < cluster) stages.empty().arrive_in_block(lane);
      stages.advance();
    }
  }

  // Adds the bias, rounds z to the half type as a Linear layer does, and stores the warp's 16 columns of each strip.
  __device__ __forceinline__ void hand_over(const float (&bias)[2]) {
    const int row = lane / 16 * 8 + lane % 8, column = warp * 16 + lane / 8 % 2 * 8;
#pragma unroll
    for (int top = 0; top < kRows; top += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two_rows = sums + top / 2 + 2 * i;
        pairs[i] = ptx::packed<T>(two_rows[0] + bias[i % 2], two_rows[1] + bias[i % 2]);
      }
      if (top % Strip::kRows == 0) strips.wait_empty();
      const int place = (top % Strip::kRows + row) * Strip::kPitch + column;
      ptx::store_transposed(strips.buffer() + place * kValueBytes, pairs);
      if ((top + 16) % Strip::kRows) continue;
      __syncwarp();
      if (lane == 0) strips.full().arrive();
      strips.advance();
    }
  }
};

}  // namespace fuselab::halves
