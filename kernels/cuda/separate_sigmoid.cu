// sigmoid_residual as a framework runs it: one kernel a step, and a trip through memory between each two.
// The output crosses the memory bus seven times, where the arithmetic needs two.
#include "cuda/common/epilogues.cuh"

namespace fuselab {
namespace {

constexpr int kThreads = 256, kEach = 4;

// to[i] = step(i). A thread has several loads in flight; with one, latency would limit it before bandwidth does.
template <class Step>
__global__ void elementwise(float* to, int64_t count, Step step) {
  const int64_t first = blockIdx.x * int64_t{kThreads * kEach} + threadIdx.x;
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (first + i * kThreads < count) values[i] = step(first + i * kThreads);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (first + i * kThreads < count) to[first + i * kThreads] = values[i];
}

struct Sigmoid {
  const float* z;
  __device__ float operator()(int64_t i) const { return sigmoid(z[i]); }
};

struct Multiply {
  const float* gate;
  float factor;
  __device__ float operator()(int64_t i) const { return gate[i] * factor; }
};

struct Add {
  const float *gate, *z;
  __device__ float operator()(int64_t i) const { return gate[i] + z[i]; }
};

void in_steps(const Problem& p) {
  const int64_t count = p.batch * p.out, blocks = ceil_div(count, kThreads * kEach);
  float* gate = p.scratch<float>(count);
  elementwise<<<blocks, kThreads, 0, stream_of(p)>>>(gate, count, Sigmoid{p.y});
  elementwise<<<blocks, kThreads, 0, stream_of(p)>>>(gate, count, Multiply{gate, p.factor});
  elementwise<<<blocks, kThreads, 0, stream_of(p)>>>(p.y, count, Add{gate, p.y});
}

const Kernel kernel("separate", Model::kSigmoidResidual, in_steps);

}  // namespace
}  // namespace fuselab
