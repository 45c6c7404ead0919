// The steps of scale_batchnorm that do not depend on how the statistics were gathered.
#pragma once

#include "cpu/common/tile.h"

namespace fuselab {

// y = (y - mean) * gain + beta, with one value a feature. Folding the mean into beta would cancel.
struct Affine {
  const float *mean, *gain, *beta;
  float operator()(float z, int64_t feature) const { return (z - mean[feature]) * gain[feature] + beta[feature]; }
};

// Writes the statistics of a tile that is in cache: the mean first, then the deviations from it.
// `pending_scale` is a scale that the statistics are to include although y does not.
template <class T>
void tile_statistics(const ProblemOf<T>& p, const Tile& tile, const Partials& partials,
                     const float* pending_scale = nullptr) {
  const int64_t at = tile.row / partials.rows * p.out + tile.feature, count = tile.features;
  float* __restrict mean = partials.mean + at, * __restrict m2 = partials.m2 + at;
  std::fill_n(mean, count, 0.f), std::fill_n(m2, count, 0.f);
  for (int64_t r = 0; r < tile.rows; ++r) {
    const T* z = tile.line(p, r);
    for (int64_t f = 0; f < count; ++f) mean[f] += z[f];
  }
  for (int64_t f = 0; f < count; ++f) mean[f] /= static_cast<float>(tile.rows);
  for (int64_t r = 0; r < tile.rows; ++r) {
    const T* z = tile.line(p, r);
    for (int64_t f = 0; f < count; ++f) m2[f] += (z[f] - mean[f]) * (z[f] - mean[f]);
  }
  if (!pending_scale) return;
  const float* scale = pending_scale + tile.feature;
  for (int64_t f = 0; f < count; ++f) mean[f] *= scale[f], m2[f] *= scale[f] * scale[f];
}

// Gathers the statistics of all of y, in tiles that read consecutive features.
Partials tiled_statistics(const Problem& p, const float* pending_scale);

constexpr int64_t kMergedTogether = 64;  // features

// The mean and M2 over the whole batch of up to kMergedTogether features, from `first` on.
FUSELAB_EXPORT void merge_features(const Call& p, const Partials& in, int64_t first, int64_t count, float* whole_mean,
                                   float* whole_m2);

// The same for every feature.
FUSELAB_EXPORT void merge(const Call& p, const Partials& in, float* whole_mean, float* whole_m2);

// Merges the partials and updates the buffers. In eval mode it takes the buffers instead.
Affine affine_from(const Problem& p, const Partials& partials);

// scale_batchnorm as three steps, around one way of gathering the statistics.
template <Partials (*statistics)(const Problem&)>
void batchnorm_in_steps(const Problem& p) {
  transform(p, [scale = p.norm.scale](float z, int64_t feature) { return z * scale[feature]; });
  transform(p, affine_from(p, p.norm.training ? statistics(p) : Partials{}));
}

}  // namespace fuselab
