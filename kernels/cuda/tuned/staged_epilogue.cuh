// A long epilogue as a loop over 32 rows at a time, which pass through the warp's own part of shared memory.
//
// Applied to the accumulators where they lie, a function must be unrolled 128 times, and a long one then overflows the
// instruction cache. Staging also changes the layout: 16 neighbouring lanes get a row's 16 features, so the loads and
// stores of further matrices coalesce, and then one lane gets a whole row, so its statistics need no shuffles.
#pragma once

#include "cuda/tuned/fragment.cuh"
#include "cuda/tuned/ptx.cuh"

namespace fuselab::tuned {

struct Staging {
  // With this pitch, and half-warps that are four rows apart, no read has a bank conflict.
  static constexpr int kRows = 32, kColumns = kFeatures / kConsumerWarps, kPitch = kColumns + 4;
  static constexpr int kWarpBytes = kRows * kPitch * sizeof(float), kBytes = kConsumerWarps * kWarpBytes;
  static_assert(kColumns == kWidestChunk, "a warp has whole chunks");
  uint32_t base;

  __device__ uint32_t at(int row, int column) const {
    return base + threadIdx.x / 32 * kWarpBytes + (row * kPitch + column) * sizeof(float);
  }
  __device__ static int row_of(int i) { return i / 4 * 8 + i % 4 + threadIdx.x / 16 % 2 * 4; }

  __device__ __forceinline__ void read_row(int row, float (&values)[kColumns]) const {
#pragma unroll
    for (int i = 0; i < kColumns; i += 4) reinterpret_cast<float4&>(values[i]) = ptx::load_shared(at(row, i));
  }

  // Registers cannot be indexed at run time, so each round has its own stores. They are of single floats: pairs would
  // have to lie in neighbouring registers, and beside a long epilogue the main loop would spill for that.
  template <int kTileRows>
  __device__ __forceinline__ void fill(const Fragment<kTileRows>& f, int round) const {
    using F = Fragment<kTileRows>;
    const uint32_t mine = at(F::first_row(threadIdx.x), F::first_feature(threadIdx.x) % kColumns);
#pragma unroll
    for (int first = 0; first < F::kCount; first += kRows / 2)
      if (first == round * kRows / 2)
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i)
          ptx::store_shared(mine + (F::row_of(i) * kPitch + F::side_of(i)) * sizeof(float), f.value[first + i]);
  }
};

// One lane's row, from the values that the warp has just computed.
template <class Epilogue>
__device__ __forceinline__ void gather_row(const Epilogue& epilogue, Staging staging, int row, int first_feature,
                                           int features) {
  constexpr int kChunk = Epilogue::kChunk;
  alignas(16) float y[Staging::kColumns];
  staging.read_row(threadIdx.x % 32, y);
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

// The same where the operands are swapped, so that `f` and `a` describe the transpose of y. Staging turns it back:
// a lane gets one feature of the warp's 16 rows of y.
template <int kRows, class Epilogue>
__device__ __forceinline__ void apply_swapped(const Fragment<kRows>& f, const Operands& a, const float* bias,
                                              const Epilogue& epilogue, const Work& work, Staging staging) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_row = work.feature + warp * Staging::kColumns, rows = a.out - first_row, out = a.batch;
  if (rows <= 0) return;
  const int features = min(kRows, out - work.row);
  const auto feature_after = [&](int done) { return min(work.row + done + lane, out - 1); };
  const auto bias_after = [&](int done) { return bias ? __ldg(bias + feature_after(done)) : 0.f; };
  float next_bias = bias_after(0);  // loaded a round ahead
#pragma unroll 1
  for (int done = 0; done < features; done += Staging::kRows) {
    const int feature = feature_after(done);
    const auto apply = epilogue.of(feature);
    const float added = next_bias;
    next_bias = bias_after(done + Staging::kRows);
    staging.fill(f, done / Staging::kRows);
    __syncwarp();
    alignas(16) float z[Staging::kColumns];
    staging.read_row(lane, z);
    __syncwarp();
    float* y = a.y + int64_t{first_row} * out + feature;
#pragma unroll
    for (int i = 0; i < Staging::kColumns; ++i, y += out) {
      const Place place{first_row + min(i, rows - 1), i < rows && done + lane < features};
      ptx::store_if(place.inside, y, apply(z[i] + added, place));
    }
  }
}

}  // namespace fuselab::tuned
