// A gate inside the GEMM, so that the wide z is never stored.
//
// The GEMM computes z with its sides interleaved: as they lie, or as WeightInHalves fetches them. A thread's two
// neighbouring features are then the sides of one feature of y, and a warp has eight of those.
// Here the Operands describe z, but for their `y`, which is half as wide.
#pragma once

#include "cuda/tuned/staged_epilogue.cuh"

namespace fuselab::tuned {

// Each store of a warp fills a 32-byte sector in each of four rows.
template <int kRows, class Epilogue>
__device__ __forceinline__ void apply_gate_in_registers(const Fragment<kRows>& f, const Operands& a,
                                                        const Epilogue& epilogue, const Work& work) {
  using F = Fragment<kRows>;
  const int first_row = work.row + F::first_row(threadIdx.x), out = a.out / 2;
  const int feature = (work.feature + F::first_feature(threadIdx.x)) / 2;
  const int rows = feature < out ? a.batch - first_row : 0;
  const auto join = epilogue.of(min(feature, out - 1));
  const auto store = [&](float* y, int i) {
    ptx::store_if(F::row_of(i) < rows, y, join(f.value[i], f.value[i + 2], f.place_in(work, a, i)));
  };
  float* y = a.y + int64_t{first_row} * out + feature;
#pragma unroll
  for (int i = 0; i < F::kCount; i += 4, y += 8ll * out) {
    store(y, i);
    store(y + out, i + 1);
  }
}

// As `apply_staged`, but eight lanes share a row, and each reads a pair from it.
template <int kRows, class Epilogue>
__device__ __forceinline__ void apply_gate_staged(const Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                                  const Work& work, Staging staging) {
  constexpr int kPairs = Staging::kColumns / 2, kEach = Staging::kRows * kPairs / 32;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_feature = work.feature / 2 + warp * kPairs, out = a.out / 2;
  if (first_feature >= out) return;
  const int feature = min(first_feature + lane % kPairs, out - 1), column = 2 * (feature - first_feature);
  const auto join = epilogue.of(feature);
  // The two rows of a half-warp are four apart, so no read has a bank conflict.
  const auto row_of = [first = lane / 16 + lane / 8 % 2 * 4](int i) { return first + i / 2 * 8 + i % 2 * 2; };
  const int tile_rows = at_most(kRows, a.batch - work.row);
#pragma unroll 1
  for (int done = 0; done < tile_rows; done += Staging::kRows) {
    const int last = tile_rows - done - 1;
    staging.fill(f, done / Staging::kRows);
    __syncwarp();
    float2 sides[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) sides[i] = ptx::load_shared_pair(staging.at(min(row_of(i), last), column));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int64_t row = work.row + done + min(row_of(i), last);
      a.y[row * out + feature] = join(sides[i].x, sides[i].y, Place{row, true});
    }
  }
}

template <int kRows, class Epilogue>
__device__ __forceinline__ void apply_gate(const Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                           const Work& work, Staging staging) {
  if constexpr (Epilogue::kShort)
    apply_gate_in_registers(f, a, epilogue, work);
  else
    apply_gate_staged(f, a, epilogue, work, staging);
}

}  // namespace fuselab::tuned
