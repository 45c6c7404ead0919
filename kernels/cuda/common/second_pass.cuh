// The second half of an epilogue that normalises, as a pass of its own: it merges the statistics that the first half
// left for each group of rows, reads y once, and writes it once. problem.h says what such an epilogue has.
#pragma once

#include "cuda/common/batchnorm.cuh"

namespace fuselab {

constexpr int kFewGroups = 4;  // what a thread merges with all its loads in flight

// Merges one feature's groups in a fixed order, by Chan's parallel form of Welford's update. This thread takes the
// groups first, first + step, ... and `total` adds up the shares of all threads.
template <class Total>
__device__ float2 merge(const Operands& a, const Partials& in, int64_t feature, int first, int step, Total total) {
  const int groups = in.groups;
  const float rows = in.rows, last_rows = a.batch - (groups - 1) * in.rows;
  const float origin = origin_from(in.mean[feature]), one_row = 1.f / a.batch;
  const auto for_each_group = [&](auto visit) {
#pragma unroll 1
    for (int start = first; start < groups; start += kFewGroups * step)
#pragma unroll
      for (int i = 0, group = start; i < kFewGroups; ++i, group += step) {
        const int64_t at = min(group, groups - 1) * a.out + feature;
        const float mean = in.mean[at], m2 = in.m2[at];
        if (group < groups) visit(group == groups - 1 ? last_rows : rows, mean, m2);
      }
  };
  float distance = 0, whole_m2 = 0;
  for_each_group([&](float count, float mean, float m2) {
    distance += count * one_row * (mean - origin);  // weighted first, so that one huge group does not overflow the sum
    whole_m2 += m2;
  });
  const float whole_mean = origin + total(distance);
  if (groups > 1)
    for_each_group(
        [&](float count, float mean, float) { whole_m2 += count * (mean - whole_mean) * (mean - whole_mean); });
  return {whole_mean, total(whole_m2)};
}

// A warp takes 128 neighbouring features of eight rows.
struct SecondPass {
  static constexpr int kWarps = 8, kRowsEach = 8, kRows = kWarps * kRowsEach, kFeatures = 128;
};

// Without `partials` it gives the epilogue zeros for the statistics, and updates no buffer.
template <bool kAligned, class Epilogue>
__global__ __launch_bounds__(32 * SecondPass::kWarps, 4) void normalise_kernel(Operands a, Epilogue epilogue,
                                                                               Partials partials) {
  constexpr int kRowsEach = SecondPass::kRowsEach, kFeatures = SecondPass::kFeatures;
  __shared__ typename Epilogue::Factors factors[kFeatures];
  // Backwards, because what the kernel before touched last is still in L2.
  const Tile tile(a.out, SecondPass::kRows, kFeatures, gridDim.x - 1 - blockIdx.x);
  constexpr int kStride = kAligned ? 1 : 32;
  const int column = threadIdx.x % 32 * (kAligned ? 4 : 1), left = at_most(kFeatures, a.out - tile.feature) - column;
  const int64_t first_row = tile.row + threadIdx.x / 32 * kRowsEach;
  const int rows = at_most(kRowsEach, a.batch - first_row);
  float* y = a.y + first_row * a.out + tile.feature + column;

  wait_for_prior_grid();
  Quad quads[kRowsEach];  // requested first, so that they travel while the statistics are merged
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r) quads[r] = Quad::load<kAligned, kStride>(y + r * a.out, r < rows ? left : 0);

  if (const int64_t feature = tile.feature + threadIdx.x; threadIdx.x < kFeatures && feature < a.out) {
    const auto factors_from = epilogue.factors_of(feature);
    const auto track = epilogue.tracker_of(feature);
    float2 merged{};
    if (partials.mean) {
      merged = merge(a, partials, feature, 0, 1, [](float all) { return all; });
      if (tile.group == 0) track(merged.x, merged.y);
    }
    factors[threadIdx.x] = factors_from(merged.x, merged.y);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto own = factors[column + i * kStride];
#pragma unroll
    for (int r = 0; r < kRowsEach; ++r) quads[r].v[i] = epilogue.normalise(quads[r].v[i], own);
  }
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r) quads[r].template store<kAligned, kStride>(y + r * a.out, r < rows ? left : 0);
}

// For a small y, whose time is all latency. A block takes only 32 features, so all its warps share in merging them.
template <class Epilogue>
__global__ __launch_bounds__(32 * SecondPass::kWarps) void narrow_normalise_kernel(Operands a, Epilogue epilogue,
                                                                                   Partials partials) {
  constexpr int kWarps = SecondPass::kWarps, kRowsEach = SecondPass::kRowsEach;
  const Tile tile(a.out, SecondPass::kRows, 32);
  const bool inside = tile.feature + threadIdx.x < a.out;
  const int64_t feature = at_most(tile.feature + threadIdx.x, a.out - 1),
                first_row = tile.row + threadIdx.y * kRowsEach;
  const int rows = inside ? at_most(kRowsEach, a.batch - first_row) : 0;
  float* y = a.y + first_row * a.out + feature;
  // The kernel that gathered the statistics wrote no parameter, so these need not wait for it.
  const auto factors_from = epilogue.factors_of(feature);
  const auto track = epilogue.tracker_of(feature);

  wait_for_prior_grid();
  float values[kRowsEach] = {};
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r)
    if (r < rows) values[r] = y[r * a.out];
  const float2 merged =
      merge(a, partials, feature, threadIdx.y, kWarps, [](float share) { return column_sum<kWarps>(share); });
  const auto factors = factors_from(merged.x, merged.y);
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r)
    if (r < rows) y[r * a.out] = epilogue.normalise(values[r], factors);
  if (inside && first_row == 0) track(merged.x, merged.y);
}

template <class Epilogue>
void launch_second_pass(const Problem& p, const Epilogue& epilogue, Partials partials) {
  constexpr int kOneWave = 512, kWarps = SecondPass::kWarps;  // blocks, and warps in each
  const unsigned narrow_blocks = count_tiles(p, SecondPass::kRows, 32);
  if (partials.groups > 1 && partials.groups <= 2 * kWarps * kFewGroups && narrow_blocks <= kOneWave)
    return launch_dependent(narrow_normalise_kernel<Epilogue>, narrow_blocks, dim3(32, kWarps), p, Operands(p),
                            epilogue, partials);

  const unsigned blocks = count_tiles(p, SecondPass::kRows, SecondPass::kFeatures);
  // Merging again in every block saves a launch. That pays while it is little work, or the grid is one wave.
  if (partials.groups > (blocks <= kOneWave ? 4 : 1) * kFewGroups) {
    const Partials whole = Partials::allocate(p, p.batch);
    merge_groups(p, partials, whole);
    partials = whole;
  }
  const auto kernel = rows_aligned(p.y, p.out) ? normalise_kernel<true, Epilogue> : normalise_kernel<false, Epilogue>;
  launch_dependent(kernel, blocks, 32 * kWarps, p, Operands(p), epilogue, partials);
}

}  // namespace fuselab
