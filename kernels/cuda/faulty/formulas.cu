// WRONG ON PURPOSE: scale_batchnorm with right reductions and wrong algebra. One thread takes one feature.
#include "cuda/common/batchnorm.cuh"

namespace fuselab {
namespace {

enum class Fault { kNoScale, kNoAffine, kOnePassVariance };

template <Fault kFault>
__global__ void batchnorm(Operands a, BatchNorm norm) {
  const int64_t feature = thread_index();
  if (feature >= a.out) return;
  float scale = norm.scale[feature];
  // FAULT no_scale: normalising undoes a scale's size, but not its sign
  if (kFault == Fault::kNoScale) scale = 1.f;
  const auto z = [&](int64_t row) { return a.y[row * a.out + feature] * scale; };

  const FeatureNorm mine(norm, feature);
  float mean = mine.running_mean, variance = mine.running_var;
  if (norm.training) {
    float sum = 0, squares = 0, m2 = 0;
    for (int64_t row = 0; row < a.batch; ++row) sum += z(row), squares += z(row) * z(row);
    mean = sum / a.batch;
    if (kFault == Fault::kOnePassVariance)
      // FAULT one_pass_variance: E[z^2] - E[z]^2 cancels when the mean dwarfs the spread
      m2 = squares - sum * mean;
    else
      for (int64_t row = 0; row < a.batch; ++row) m2 += (z(row) - mean) * (z(row) - mean);
    variance = m2 / a.batch;
    mine.track(norm, feature, mean, m2, a.batch);
  }

  Affine affine = mine.affine(norm, mean, variance);
  // FAULT no_affine: no gamma, no beta
  if (kFault == Fault::kNoAffine) affine = {mean, rsqrtf(variance + norm.eps), 0.f};
  for (int64_t row = 0; row < a.batch; ++row) a.y[row * a.out + feature] = affine(z(row));
}

template <Fault kFault>
void launch(const Problem& p) {
  batchnorm<kFault><<<ceil_div(p.out, 64), 64, 0, stream_of(p)>>>(Operands(p), p.norm);
}

const Kernel kernels[] = {
    {"no_scale", Model::kScaleBatchNorm, launch<Fault::kNoScale>},
    {"no_affine", Model::kScaleBatchNorm, launch<Fault::kNoAffine>},
    {"one_pass_variance", Model::kScaleBatchNorm, launch<Fault::kOnePassVariance>},
};

}  // namespace
}  // namespace fuselab
