// WRONG ON PURPOSE: the textbook's B[k][n], applied to a weight that torch stores as [out, in].
// Both layouts have the same number of values, so no access is out of bounds and no tool complains.
#include "cuda/common/one_output_gemm.cuh"

namespace fuselab {
namespace {

struct Transposed {
  __device__ static float dot(const Operands& a, const Tile&, int64_t row, int64_t feature) {
    float sum = 0;
    for (int64_t k = 0; k < a.in; ++k)
      // FAULT weight_layout: should be [feature * in + k]
      sum += a.x[row * a.in + k] * a.weight[k * a.out + feature];
    return sum;
  }
};

const GemmKernels<OneOutputGemm<Transposed>> kernels("weight_layout");

}  // namespace
}  // namespace fuselab
