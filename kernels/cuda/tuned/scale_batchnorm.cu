// Instantiates the tuned GEMM for scale_batchnorm. Each model has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kScaleBatchNorm, [](const Problem& p) {
  if (const SmallGemm small(p); small.is_faster) return small.launch(p, ScaleBatchNorm{p.norm});
  if (p.norm.training) {
    const auto schedule = choose_whole_batch_schedule(p);
    if (schedule && launch_whole_batch(p, *schedule)) return;
  }
  fuse_scale_batchnorm<SplitGemm<>>(p);
});

}  // namespace fuselab::tuned
