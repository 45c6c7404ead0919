// The epilogue: what a consumer warp does with its accumulators once a tile's main loop has ended.
#pragma once

#include "cuda/common/epilogues.cuh"
#include "cuda/tuned/fallback.cuh"
#include "cuda/tuned/ptx.cuh"
#include "cuda/tuned/split_k.cuh"

namespace fuselab::tuned {

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Each feature's mean and M2 over the tile. The tile is transposed, so a feature's rows already sit in four
// neighbouring lanes.
template <bool kFullTile, int kRows>
__device__ __forceinline__ void tile_statistics(const Fragment<kRows>& f, const Operands& a, const Partials& partials,
                                                const Work& work) {
  using F = Fragment<kRows>;
  const int rows = kFullTile ? kRows : a.batch - work.row, rows_left = rows - F::first_row(threadIdx.x);
  float mean[2] = {}, m2[2] = {};
#pragma unroll
  for (int i = 0; i < F::kCount; ++i)
    if (kFullTile || F::row_of(i) < rows_left) mean[F::side_of(i)] += f.value[i];
  for (float& sum : mean) sum = quad_sum(sum) / rows;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const float apart = f.value[i] - mean[F::side_of(i)];
    if (kFullTile || F::row_of(i) < rows_left) m2[F::side_of(i)] += apart * apart;
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int64_t feature = work.feature + F::first_feature(threadIdx.x) + side,
                  at = work.row / kRows * a.out + feature;
    const float total = quad_sum(m2[side]);
    if (threadIdx.x % 4 == 0 && feature < a.out) partials.mean[at] = mean[side], partials.m2[at] = total;
  }
}

template <int kRows>
__device__ __forceinline__ void store(const Fragment<kRows>& f, const Operands& a, const Work& work) {
  using F = Fragment<kRows>;
  const int first_row = work.row + F::first_row(threadIdx.x), feature = work.feature + F::first_feature(threadIdx.x);
  const int rows_left = feature < a.out ? a.batch - first_row : 0, out = a.out;
  const bool paired = out % 2 == 0 && reinterpret_cast<uintptr_t>(a.y) % 8 == 0, has_right = feature + 1 < out;
  const auto for_each_row = [&](auto write) {
    float* y = a.y + first_row * a.out + feature;
#pragma unroll
    for (int i = 0; i < F::kCount; i += 4, y += 8ll * out) {
      write(y, f.value[i], f.value[i + 2], F::row_of(i) < rows_left);
      write(y + out, f.value[i + 1], f.value[i + 3], F::row_of(i + 1) < rows_left);
    }
  };
  if (paired)
    for_each_row(
        [](float* y, float left, float right, bool inside) { ptx::store_if(inside, y, make_float2(left, right)); });
  else
    for_each_row([&](float* y, float left, float right, bool inside) {
      ptx::store_if(inside, y, left), ptx::store_if(inside && has_right, y + 1, right);
    });
}

// Turns the accumulators into z = x W^T + b. With split-K only the warp that gets the whole sums returns true.
template <int kRows>
__device__ __forceinline__ bool finish_z(Fragment<kRows>& f, const Operands& a, const Fallback& fallback,
                                         const SplitKWorkspace& workspace, const Work& work) {
  if constexpr (kRows > kTallestSplit) {
    rescale_and_check(f, a, fallback, {work.row, work.feature, {0, int(a.in)}});
    return true;
  } else {
    const Columns columns{work.first_step * kDepth, int(at_most((work.first_step + work.steps) * kDepth, a.in))};
    rescale_and_check(f, a, fallback, {work.row, work.feature, columns});
    return workspace.k_splits == 1 || reduce_split_k(f, workspace, work);
  }
}

// It calls `finish_z` itself, so that the features' parameters load meanwhile.
template <int kRows, class Epilogue, class FinishZ>
__device__ __forceinline__ void apply_in_registers(Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                                   const Work& work, FinishZ finish_z) {
  using F = Fragment<kRows>;
  const int feature = work.feature + F::first_feature(threadIdx.x);
  const auto left = epilogue.of(at_most(feature, a.out - 1)), right = epilogue.of(at_most(feature + 1, a.out - 1));
  if (!finish_z()) return;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const Place place = a.place(work.row + F::first_row(threadIdx.x) + F::row_of(i), feature + F::side_of(i));
    f.value[i] = F::side_of(i) ? right(f.value[i], place) : left(f.value[i], place);
  }
  store(f, a, work);
  if constexpr (Epilogue::kStatistics) {
    if (!epilogue.partials.mean) return;
    work.row + kRows <= a.batch ? tile_statistics<true>(f, a, epilogue.partials, work)
                                : tile_statistics<false>(f, a, epilogue.partials, work);
  }
}

}  // namespace fuselab::tuned
