// Instantiates the tuned GEMM for sigmoid_residual. Each model has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kSigmoidResidual, fuse_sigmoid_residual<PlannedGemm<SigmoidResidual>>);

}  // namespace fuselab::tuned
