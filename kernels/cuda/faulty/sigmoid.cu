// WRONG ON PURPOSE: two misreadings of sigmoid(z) * factor + z.
#include "cuda/common/epilogues.cuh"

namespace fuselab {
namespace {

__global__ void no_residual(float* y, int64_t count, float factor) {
  const int64_t i = thread_index();
  if (i < count) y[i] = sigmoid(y[i]) * factor;  // FAULT: z is never added back
}

__global__ void late_residual(float* y, int64_t count, float factor) {
  const int64_t i = thread_index();
  if (i >= count) return;
  y[i] = sigmoid(y[i]);
  y[i] = y[i] * factor + y[i];  // FAULT: the line above has overwritten z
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
