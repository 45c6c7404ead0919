#include "cpu/common/batchnorm.h"

#include <cmath>

namespace fuselab {

Partials tiled_statistics(const Problem& p, const float* pending_scale) {
  const Partials partials = Partials::allocate(p, 32);
  for_each_tile(p, partials.rows, 1024, 2,
                [&](const Tile& tile) { tile_statistics(p, tile, partials, pending_scale); });
  return partials;
}

// Merges the groups' means, and then their M2 and that of their means. It adds in float64 and in group order, so no
// number of threads changes it. The mean is a plain sum, in which an Inf stays an Inf.
void merge_features(const Call& p, const Partials& in, int64_t first, int64_t count, float* whole_mean,
                    float* whole_m2) {
  double mean[kMergedTogether] = {}, m2[kMergedTogether] = {};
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

// Updates the buffers, and replaces each feature's M2 by its gain.
static void update_buffers(const Problem& p, const float* mean, float* __restrict m2) {
  const BatchNorm& norm = p.norm;
  const float momentum = norm.momentum, keep = 1.f - momentum, eps = norm.eps, rows = p.batch;
#pragma omp simd
  for (int64_t f = 0; f < p.out; ++f) {
    norm.running_mean[f] = keep * norm.running_mean[f] + momentum * mean[f];
    norm.running_var[f] = keep * norm.running_var[f] + momentum * (m2[f] / (rows - 1));
    m2[f] = norm.gamma[f] / std::sqrt(m2[f] / rows + eps);
  }
  ++*norm.batches_tracked;
}

void merge(const Call& p, const Partials& in, float* whole_mean, float* whole_m2) {
#pragma omp parallel for schedule(static) if (worth_threads(in.groups * p.out))
  for (int64_t first = 0; first < p.out; first += kMergedTogether)
    merge_features(p, in, first, std::min(kMergedTogether, p.out - first), whole_mean + first, whole_m2 + first);
}

Affine affine_from(const Problem& p, const Partials& partials) {
  const BatchNorm& norm = p.norm;
  float *gain = p.scratch<float>(2 * p.out), *mean = gain + p.out;
  if (norm.training) {
    merge(p, partials, mean, gain);
    update_buffers(p, mean, gain);
    return {mean, gain, norm.beta};
  }
  for (int64_t f = 0; f < p.out; ++f) gain[f] = norm.gamma[f] / std::sqrt(norm.running_var[f] + norm.eps);
  return {norm.running_mean, gain, norm.beta};
}

}  // namespace fuselab
