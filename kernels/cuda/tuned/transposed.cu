// The Linear layer with a weight that lies transposed in memory: the two products of the backward pass.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kTransposedWeight, fuse_nothing<PlannedGemm<Identity, TransposedWeight>>);

}  // namespace fuselab::tuned
