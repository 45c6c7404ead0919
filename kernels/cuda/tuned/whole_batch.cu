// Instantiates the tuned GEMM for LinearScaleBatchNorm in training mode, with no second pass; see batchnorm.cuh.
#include "cuda/tuned/scale_batchnorm.cuh"

namespace fuselab::tuned {

template bool launch_whole_batch<RowMajorWeight>(const Problem&, const Schedule&, const BatchNormInTraining&);

}  // namespace fuselab::tuned
