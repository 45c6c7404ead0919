// Instantiates the tuned GEMM for LinearScaleBatchNorm in eval mode, where it is elementwise.
#include "cuda/tuned/scale_batchnorm.cuh"

namespace fuselab::tuned {

struct BatchNormInEval : EpilogueDefaults {
  static constexpr bool kShort = true;
  BatchNorm norm;

  __device__ auto of(int64_t feature) const {
    const float scale = norm.scale[feature];
    const Affine affine = FeatureNorm(norm, feature).running_affine(norm);
    return [=](float z, Place) { return affine(z * scale); };
  }
};

void launch_batchnorm_in_eval(const Problem& p) { PlannedGemm<BatchNormInEval>::launch(p, {{}, p.norm}); }

}  // namespace fuselab::tuned
