// Instantiates the tuned GEMM for LinearScaleBatchNorm in training mode, with a second pass or as the small kernel.
#include "cuda/tuned/scale_batchnorm.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kScaleBatchNorm, [](const Problem& p) {
  if (!p.norm.training) return launch_batchnorm_in_eval(p);
  PlannedGemm<BatchNormInTraining>::launch(p, {{}, p.norm, p.batch});
});

}  // namespace fuselab::tuned
