// Right, on a GPU: one warp normalises one row.
#include <cuda_runtime.h>

__global__ void normalise(const float* x, const float* weight, float eps, float* y, int width) {
  const long start = static_cast<long>(blockIdx.x) * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += warpSize) sum += x[start + i] * x[start + i];
  for (int step = warpSize / 2; step > 0; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  const float scale = rsqrtf(sum / width + eps);
  for (int i = threadIdx.x; i < width; i += warpSize) y[start + i] = x[start + i] * scale * weight[i];
}

void launch(const float* x, const float* weight, float eps, float* y, int rows, int width, cudaStream_t stream) {
  normalise<<<rows, 32, 0, stream>>>(x, weight, eps, y, width);
}
