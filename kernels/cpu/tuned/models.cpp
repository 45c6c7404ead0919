// The tuned GEMM for the layers of fuselab.nn, which are called without any tracing.
#include "cpu/common/second_pass.h"
#include "cpu/tuned/gemm.h"

namespace fuselab {

// The second half of LinearScaleBatchNorm in training mode.
struct BatchNormInTraining {
  struct Factors {
    float values[3];  // the mean, the gain and beta
  };
  BatchNorm norm;
  float rows;
  Partials partials;

  auto factors_of(int64_t f) const {
    return [=](float mean, float m2) {
      return Factors{mean, norm.gamma[f] / std::sqrt(m2 / rows + norm.eps), norm.beta[f]};
    };
  }
  float normalise(float value, const Factors& own) const {
    return (value - own.values[0]) * own.values[1] + own.values[2];
  }
  auto tracker_of(int64_t f) const {
    return [=](float mean, float m2) {
      const float keep = 1.f - norm.momentum;
      norm.running_mean[f] = keep * norm.running_mean[f] + norm.momentum * mean;
      norm.running_var[f] = keep * norm.running_var[f] + norm.momentum * (m2 / (rows - 1));
      if (f == 0) ++*norm.batches_tracked;
    };
  }
};

static void scale_batchnorm(const Problem& p) {
  if (!p.norm.training) return fuse_scale_batchnorm<TunedGemm>(p);
  const BatchNormInTraining second_half{p.norm, float(p.batch), Partials::allocate(p, TunedGemm::kTileRows)};
  const auto scaled = [scale = p.norm.scale](float z, int64_t f) { return z * scale[f]; };
  const auto first_half = [&](const Tile& tile) {
    apply(p, tile, scaled);
    tile_statistics(p, tile, second_half.partials);
  };
  SecondPass second_pass(p, second_half);
  TunedGemm::run(p, first_half, [&](const Tile& block) { second_pass.after_block(block); });
  second_pass.finish();
}

static void sigmoid_residual(const Problem& p) { fuse<TunedGemm>(p, SigmoidResidual{p.factor}); }

static const Kernel kernels[] = {{"tuned", Model::kLinear, fuse_nothing<TunedGemm>},
                                 {"tuned", Model::kTransposedWeight, fuse_nothing<TunedGemm>},
                                 {"tuned", Model::kSigmoidResidual, sigmoid_residual},
                                 {"tuned", Model::kScaleBatchNorm, scale_batchnorm}};

}  // namespace fuselab
