// sigmoid_residual in one pass: each value is read once and written once, 16 bytes at a time.
#include "cuda/common/epilogues.cuh"

namespace fuselab {
namespace {

constexpr int kThreads = 256;

template <bool kAligned>
__device__ void apply(float* at, int left, SigmoidResidual epilogue) {
  Quad quad = Quad::load<kAligned>(at, left);
#pragma unroll
  for (float& z : quad.v) z = epilogue(z);
  quad.store<kAligned>(at, left);
}

// Nothing here depends on the feature, so y is one long row, and only its last quad can be short.
__global__ void fused_sigmoid(float* y, int64_t count, SigmoidResidual epilogue) {
  const int64_t at = 4 * thread_index();
  const int left = at_most(4, count - at);
  rows_aligned(y, left) ? apply<true>(y + at, left, epilogue) : apply<false>(y + at, left, epilogue);
}

void in_one_pass(const Problem& p) {
  const int64_t count = p.batch * p.out;
  fused_sigmoid<<<ceil_div(count, 4 * kThreads), kThreads, 0, stream_of(p)>>>(p.y, count, SigmoidResidual{p.factor});
}

const Kernel kernel("fused", Model::kSigmoidResidual, in_one_pass);

}  // namespace
}  // namespace fuselab
