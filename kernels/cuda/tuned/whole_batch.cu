// scale_batchnorm in training mode with no second pass; see batchnorm.cuh.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

// A cooperative launch is refused where the process may use only some of the SMs, as under MPS or in a green context.
bool launch_whole_batch(const Problem& p, const Schedule& schedule) {
  if (launch_unswapped<RowMajorWeight>(p, schedule, WholeBatchNorm{p.norm}) == cudaSuccess) return true;
  cudaGetLastError();  // clears the refusal
  return false;
}

}  // namespace fuselab::tuned
