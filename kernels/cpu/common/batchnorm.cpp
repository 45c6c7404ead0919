#include "cpu/common/batchnorm.h"

#include <cmath>

namespace fuselab {

Partials tiled_statistics(const Problem& p, const float* pending_scale) {
  const Partials partials = Partials::allocate(p, 32);
  for_each_tile(p, partials.rows, 1024, 2,
                [&](const Tile& tile) { tile_statistics(p, tile, partials, pending_scale); });
  return partials;
}

namespace {

constexpr int64_t kWidth = 64;  // features that are merged at a time

// Merges the groups' means, and then their M2 and that of their means. It adds in float64 and in group order, so no
// number of threads changes it. The mean is a plain sum, in which an Inf stays an Inf.
void merge_features(const Call& p, const Partials& in, int64_t first, int64_t count, float* whole_mean,
                    float* whole_m2) {
  double mean[kWidth] = {}, m2[kWidth] = {};
  const auto rows_in = [&](int64_t group) -> double { return std::min(in.rows, p.batch - group * in.rows); };
  for (int64_t group = 0; group < in.groups; ++group) {
    const double share = rows_in(group) / p.batch;
    for (int64_t f = 0, at = group * p.out + first; f < count; ++f) mean[f] += share * in.mean[at + f];
  }
  for (int64_t group = 0; group < in.groups; ++group) {
    const double rows = rows_in(group);
    for (int64_t f = 0, at = group * p.out + first; f < count; ++f) {
      const double apart = in.mean[at + f] - mean[f];
      m2[f] += in.m2[at + f] + rows * apart * apart;
    }
  }
  std::copy_n(mean, count, whole_mean), std::copy_n(m2, count, whole_m2);
}

// Updates some features' buffers, and replaces their M2 by their gain.
void update_buffers(const Problem& p, int64_t first, int64_t count, const float* mean, float* __restrict m2) {
  const BatchNorm& norm = p.norm;
  const float momentum = norm.momentum, keep = 1.f - momentum, eps = norm.eps, rows = p.batch;
#pragma omp simd
  for (int64_t f = 0; f < count; ++f) {
    norm.running_mean[first + f] = keep * norm.running_mean[first + f] + momentum * mean[f];
    norm.running_var[first + f] = keep * norm.running_var[first + f] + momentum * (m2[f] / (rows - 1));
    m2[f] = norm.gamma[first + f] / std::sqrt(m2[f] / rows + eps);
  }
  if (first == 0) ++*norm.batches_tracked;
}

}  // namespace

void merge(const Call& p, const Partials& in, float* whole_mean, float* whole_m2) {
#pragma omp parallel for schedule(static) if (worth_threads(in.groups * p.out))
  for (int64_t first = 0; first < p.out; first += kWidth)
    merge_features(p, in, first, std::min(kWidth, p.out - first), whole_mean + first, whole_m2 + first);
}

Affine affine_from(const Problem& p, const Partials& partials) {
  const BatchNorm& norm = p.norm;
  float *gain = p.scratch<float>(2 * p.out), *mean = gain + p.out;
  if (norm.training) {
    merge(p, partials, mean, gain);
    update_buffers(p, 0, p.out, mean, gain);
    return {mean, gain, norm.beta};
  }
  for (int64_t f = 0; f < p.out; ++f) gain[f] = norm.gamma[f] / std::sqrt(norm.running_var[f] + norm.eps);
  return {norm.running_mean, gain, norm.beta};
}

void normalise_features(const Problem& p, const Partials& partials, const Tile& block) {
  for (int64_t first = block.feature; first < block.feature + block.features; first += kWidth) {
    const int64_t count = std::min(kWidth, block.feature + block.features - first);
    float mean[kWidth], gain[kWidth];
    merge_features(p, partials, first, count, mean, gain);
    update_buffers(p, first, count, mean, gain);
    const Affine affine{mean, gain, p.norm.beta + first};
    for (int64_t row = 0; row < p.batch; ++row) {
      float* y = p.y + row * p.out + first;
#pragma omp simd
      for (int64_t f = 0; f < count; ++f) y[f] = affine(y[f], f);
    }
  }
}

}  // namespace fuselab
