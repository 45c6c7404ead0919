#include "cuda/common/batchnorm.cuh"

namespace fuselab {
namespace {

__global__ void scale_kernel(Operands a, const float* scale) {
  const Tile tile(a.out, 4, 256);
  const int64_t feature = tile.feature + threadIdx.x;
  if (feature >= a.out) return;
  for (int64_t row = tile.row; row < at_most(tile.row + 4, a.batch); ++row)
    a.y[row * a.out + feature] *= scale[feature];
}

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

__global__ __launch_bounds__(1024) void merge_kernel(Operands a, Partials in, Partials whole) {
  const int64_t feature = blockIdx.x * 32ll + threadIdx.x;
  wait_for_prior_grid();
  const float2 merged =
      merge(a, in, at_most(feature, a.out - 1), threadIdx.y, 32, [](float share) { return column_sum<32>(share); });
  if (threadIdx.y == 0 && feature < a.out) whole.mean[feature] = merged.x, whole.m2[feature] = merged.y;
}

constexpr int kWarps = 8, kRowsEach = 8, kRows = kWarps * kRowsEach, kFeatures = 128;

template <bool kAligned>
__global__ __launch_bounds__(32 * kWarps, 4) void normalise_kernel(Operands a, BatchNorm norm, Partials partials,
                                                                   const float* pending_scale) {
  __shared__ Affine affines[kFeatures];
  __shared__ float scales[kFeatures];
  // Backwards, because what the kernel before touched last is still in L2.
  const Tile tile(a.out, kRows, kFeatures, gridDim.x - 1 - blockIdx.x);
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
    const FeatureNorm mine(norm, feature);
    const float scale = pending_scale ? pending_scale[feature] : 1.f;
    float mean = mine.running_mean, variance = mine.running_var;
    if (norm.training) {
      const float2 merged = merge(a, partials, feature, 0, 1, [](float all) { return all; });
      mean = merged.x, variance = merged.y / a.batch;
      if (tile.group == 0) mine.track(norm, feature, mean, merged.y, a.batch);
    }
    affines[threadIdx.x] = mine.affine(norm, mean, variance), scales[threadIdx.x] = scale;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Affine affine = affines[column + i * kStride];
    const float scale = scales[column + i * kStride];
#pragma unroll
    for (int r = 0; r < kRowsEach; ++r) quads[r].v[i] = affine(quads[r].v[i] * scale);
  }
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r) quads[r].store<kAligned, kStride>(y + r * a.out, r < rows ? left : 0);
}

}  // namespace

void scale_features(const Problem& p) {
  scale_kernel<<<count_tiles(p, 4, 256), 256, 0, stream_of(p)>>>(Operands(p), p.norm.scale);
}

void merge_groups(const Call& p, Partials partials, Partials whole) {
  const Operands sizes(Problem{p});
  launch_dependent(merge_kernel, ceil_div(p.out, 32), dim3(32, 32), p, sizes, partials, whole);
}

void normalise(const Problem& p, Partials partials, const float* pending_scale) {
  // Merging again in every block saves a launch. That pays while it is little work, or the grid is one wave.
  const bool one_wave = count_tiles(p, kRows, kFeatures) <= 512;
  if (p.norm.training && partials.groups > (one_wave ? 4 : 1) * kFewGroups) {
    const Partials whole = Partials::allocate(p, p.batch);
    merge_groups(p, partials, whole);
    partials = whole;
  }
  const auto kernel = rows_aligned(p.y, p.out) ? normalise_kernel<true> : normalise_kernel<false>;
  launch_dependent(kernel, count_tiles(p, kRows, kFeatures), 32 * kWarps, p, Operands(p), p.norm, partials,
                   pending_scale);
}

}  // namespace fuselab
