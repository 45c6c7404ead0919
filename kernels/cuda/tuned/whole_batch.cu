// scale_batchnorm in training mode with no second pass; see batchnorm.cuh.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

void launch_whole_batch(const Problem& p, const Schedule& schedule) {
  SplitGemm<>(schedule).launch(p, WholeBatchNorm{p.norm});
}

}  // namespace fuselab::tuned
