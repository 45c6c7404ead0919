// The steps of scale_batchnorm that do not depend on how the statistics were gathered.
#pragma once

#include "cuda/common/device.cuh"

namespace fuselab {

// One feature's normalisation. The mean is subtracted first: folded into beta, it would cancel.
struct Affine {
  float mean, gain, beta;
  __device__ float operator()(float z) const { return fmaf(z - mean, gain, beta); }
};

// Means are summed as distances from the first, which keeps them small. An infinite one cannot serve: Inf - Inf is NaN.
__device__ inline float origin_from(float first_mean) { return isfinite(first_mean) ? first_mean : 0.f; }

// One feature's parameters and buffers. Make it early: its loads then travel together, and beside the data's.
struct FeatureNorm {
  float gamma, beta, running_mean, running_var;

  FeatureNorm() = default;
  __device__ FeatureNorm(const BatchNorm& norm, int64_t feature)
      : gamma(norm.gamma[feature]),
        beta(norm.beta[feature]),
        running_mean(norm.running_mean[feature]),
        running_var(norm.running_var[feature]) {}

  __device__ Affine affine(const BatchNorm& norm, float mean, float variance) const {
    return {mean, gamma * rsqrtf(variance + norm.eps), beta};
  }
  __device__ Affine running_affine(const BatchNorm& norm) const { return affine(norm, running_mean, running_var); }

  // Updates the buffers, with the unbiased variance. Exactly one thread calls this for each feature.
  __device__ void track(const BatchNorm& norm, int64_t feature, float mean, float m2, int64_t batch) const {
    const float keep = 1.f - norm.momentum;
    norm.running_mean[feature] = keep * running_mean + norm.momentum * mean;
    norm.running_var[feature] = keep * running_var + norm.momentum * (m2 / (batch - 1));
    if (feature == 0)
      atomicAdd(reinterpret_cast<unsigned long long*>(norm.batches_tracked), 1);  // need not wait for a load
  }
};

// y *= scale, as a pass of its own.
void scale_features(const Problem& p);

// Each feature's mean and M2 over the whole batch.
FUSELAB_EXPORT void merge_groups(const Call& p, Partials partials, Partials whole);

// Normalises y in one pass and updates the buffers. In eval mode `partials` is empty.
// `pending_scale` is a scale that the statistics include but y does not yet.
void normalise(const Problem& p, Partials partials, const float* pending_scale = nullptr);

// scale_batchnorm as three steps, around one way of gathering the statistics.
template <Partials (*statistics)(const Problem&)>
void batchnorm_in_steps(const Problem& p) {
  scale_features(p);
  normalise(p, p.norm.training ? statistics(p) : Partials{});
}

}  // namespace fuselab
