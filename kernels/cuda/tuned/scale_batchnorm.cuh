// The epilogue of fuselab.nn's LinearScaleBatchNorm, which is called without any tracing.
// Its kernels are in three files, so that they compile side by side.
#pragma once

#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

struct BatchNormInTraining : EpilogueDefaults {
  static constexpr bool kStatistics = true, kNormalises = true;
  using Factors = Affine;
  BatchNorm norm;
  int64_t batch;
  Partials partials;

  __device__ auto of(int64_t feature) const {
    return [scale = norm.scale[feature]](float z, Place) { return __fmul_rn(z, scale); };  // never part of an FMA
  }
  __device__ auto factors_of(int64_t feature) const {
    const FeatureNorm mine(norm, feature);
    return [=](float mean, float m2) { return mine.affine(norm, mean, m2 / batch); };
  }
  __device__ float normalise(float value, const Affine& affine) const { return affine(value); }
  __device__ auto tracker_of(int64_t feature) const {
    const FeatureNorm mine(norm, feature);
    return [=](float mean, float m2) { mine.track(norm, feature, mean, m2, batch); };
  }
};

extern template bool launch_whole_batch<RowMajorWeight>(const Problem&, const Schedule&, const BatchNormInTraining&);

void launch_batchnorm_in_eval(const Problem& p);

}  // namespace fuselab::tuned
