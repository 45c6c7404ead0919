// WRONG ON PURPOSE: two misreadings of sigmoid(z) * factor + z.
#include "cuda/common/epilogues.cuh"

namespace fuselab {
namespace {

__global__ void no_residual(float* y, int64_t count, float factor) {
  const int64_t i = thread_index();
  // FAULT no_residual: z is never added back
  if (i < count) y[i] = sigmoid(y[i]) * factor;
}

__global__ void late_residual(float* y, int64_t count, float factor) {
  const int64_t i = thread_index();
  if (i >= count) return;
  y[i] = sigmoid(y[i]);
  // FAULT late_residual: z has just been overwritten
  y[i] = y[i] * factor + y[i];
}

template <auto kernel>
void launch(const Problem& p) {
  kernel<<<ceil_div(p.batch * p.out, 256), 256, 0, stream_of(p)>>>(p.y, p.batch * p.out, p.factor);
}

const Kernel kernels[] = {
    {"no_residual", Model::kSigmoidResidual, launch<no_residual>},
    {"late_residual", Model::kSigmoidResidual, launch<late_residual>},
};

}  // namespace
}  // namespace fuselab
