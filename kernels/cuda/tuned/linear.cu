// Instantiates the tuned GEMM for the Linear layer. Each model has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kLinear, fuse_nothing<PlannedGemm<Identity>>);

}  // namespace fuselab::tuned
