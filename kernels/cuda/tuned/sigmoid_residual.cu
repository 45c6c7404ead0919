// Instantiates the tuned GEMM for fuselab.nn's LinearSigmoidResidual, which is called without any tracing.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kSigmoidResidual,
                           [](const Problem& p) { PlannedGemm<SigmoidResidual>::launch(p, {{}, p.factor}); });

}  // namespace fuselab::tuned
