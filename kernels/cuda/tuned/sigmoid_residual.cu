// Instantiates the tuned GEMM for sigmoid_residual. Each model has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kSigmoidResidual, [](const Problem& p) {
  const SmallGemm small(p);
  small.is_faster ? small.launch(p, SigmoidResidual{p.factor}) : fuse_sigmoid_residual<SplitGemm<>>(p);
});

}  // namespace fuselab::tuned
