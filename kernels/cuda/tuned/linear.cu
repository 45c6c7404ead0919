// Instantiates the tuned GEMM for the Linear layer. Each model has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kLinear, [](const Problem& p) {
  const SmallGemm small(p);
  small.is_faster ? small.launch(p, Identity{}) : fuse_nothing<SplitGemm<>>(p);
});

}  // namespace fuselab::tuned
