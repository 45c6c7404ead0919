// Not a model: a measure of the fp32 units. Each value of y gets 1024 * in multiply-adds, and memory is left idle.
#include "cuda/common/device.cuh"

namespace fuselab {
namespace {

__global__ void multiply_adds(Operands a) {
  if (thread_index() >= a.batch * a.out) return;
  const float factor = a.x[0];
  float chains[8] = {1, 2, 3, 4, 5, 6, 7, 8};  // independent, so that none waits for another
  for (int round = 0; round < a.in; ++round)
#pragma unroll
    for (int i = 0; i < 1024; ++i) chains[i % 8] = fmaf(chains[i % 8], factor, 0.5f);
  for (int i = 1; i < 8; ++i) chains[0] += chains[i];
  a.y[thread_index()] = chains[0];
}

const Kernel kernel("ceiling", Model::kLinear, [](const Problem& p) {
  multiply_adds<<<ceil_div(p.batch * p.out, 256), 256, 0, stream_of(p)>>>(Operands(p));
});

}  // namespace
}  // namespace fuselab
