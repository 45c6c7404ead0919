// A generated epilogue as a loop over 32 rows at a time, which pass through the warp's own part of shared memory.
//
// Applied to the accumulators where they lie, a function must be unrolled 128 times, and a long one then overflows the
// instruction cache. Staging also changes the layout: 16 neighbouring lanes get a row's 16 features, so the loads and
// stores of further matrices coalesce, and then one lane gets a whole row, so its statistics need no shuffles.
#pragma once

#include "cuda/tuned/ptx.cuh"
#include "cuda/tuned/schedule.cuh"

namespace fuselab::tuned {

struct Staging {
  // With this pitch, and half-warps that are four rows apart, no access has a bank conflict.
  static constexpr int kRows = 32, kColumns = kFeatures / kConsumerWarps, kPitch = kColumns + 4;
  static constexpr int kWarpBytes = kRows * kPitch * sizeof(float), kBytes = kConsumerWarps * kWarpBytes;
  static_assert(kColumns == kWidestChunk, "a warp has whole chunks");
  uint32_t base;

  __device__ uint32_t at(int row, int column) const {
    return base + threadIdx.x / 32 * kWarpBytes + (row * kPitch + column) * sizeof(float);
  }
  __device__ static int row_of(int i) { return i / 4 * 8 + i % 4 + threadIdx.x / 16 % 2 * 4; }

  // Registers cannot be indexed at run time, so each round has its own stores.
  template <int kTileRows>
  __device__ __forceinline__ void fill(const Fragment<kTileRows>& f, int round) const {
    using F = Fragment<kTileRows>;
    const uint32_t mine = at(F::first_row(threadIdx.x), F::first_feature(threadIdx.x) % kColumns);
#pragma unroll
    for (int first = 0; first < F::kCount; first += kRows / 2)
      if (first == round * kRows / 2)
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i)
          if (F::side_of(i) == 0)
            ptx::store_shared(mine + F::row_of(i) * kPitch * sizeof(float),
                              make_float2(f.value[first + i], f.value[first + i + 2]));
  }
};

// One lane's row, from the values that the warp has just computed.
template <class Epilogue>
__device__ __forceinline__ void gather_row(const Epilogue& epilogue, Staging staging, int row, int first_feature,
                                           int features) {
  constexpr int kChunk = Epilogue::kChunk;
  alignas(16) float y[Staging::kColumns];
#pragma unroll
  for (int i = 0; i < Staging::kColumns; i += 4)
    reinterpret_cast<float4&>(y[i]) = ptx::load_shared(staging.at(threadIdx.x % 32, i));
#pragma unroll
  for (int i = 0; i < Staging::kColumns; i += kChunk) {
    const int chunk = (first_feature + i) / kChunk, left = features - i;
    if (left >= kChunk)
      epilogue.gather_chunk(y + i, row, chunk);
    else if (left > 0)
      epilogue.gather_chunk(y + i, row, chunk, left);
  }
}

// A lane that is past the output's edge repeats the work of the last one inside, so the loop needs no branch.
template <int kRows, class Epilogue>
__device__ __forceinline__ void apply_staged(const Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                             const Work& work, Staging staging) {
  constexpr int kEach = Staging::kRows / 2;
  // The shuffle tells the compiler that a warp branches as one, so the main loop's state can stay in uniform registers.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_feature = work.feature + warp * Staging::kColumns;
  const int features = at_most(Staging::kColumns, a.out - first_feature), column = min(lane % 16, features - 1);
  if (features <= 0) return;
  const int64_t feature = first_feature + column;
  const auto apply = epilogue.of(feature);
  const int tile_rows = at_most(kRows, a.batch - work.row);
#pragma unroll 1
  for (int done = 0; done < tile_rows; done += Staging::kRows) {
    const int first_row = work.row + done, last = tile_rows - done - 1;
    staging.fill(f, done / Staging::kRows);
    __syncwarp();
    float y[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) y[i] = ptx::load_shared_float(staging.at(min(Staging::row_of(i), last), column));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int64_t row = first_row + min(Staging::row_of(i), last);
      a.y[row * a.out + feature] = y[i] = apply(y[i], Place{row, true});
    }
    if constexpr (Epilogue::kGathersRows) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) ptx::store_shared(staging.at(Staging::row_of(i), lane % 16), y[i]);
      __syncwarp();
      if (lane <= last) gather_row(epilogue, staging, first_row + lane, first_feature, features);
      __syncwarp();
    }
  }
}

}  // namespace fuselab::tuned
