// WRONG ON PURPOSE: three ways to misuse a shared-memory tree reduction for BatchNorm's statistics.
#include "cuda/common/batchnorm.cuh"

namespace fuselab {
namespace {

// Right if blockDim.x is a power of two, and the launch asked for blockDim.x floats of shared memory.
__device__ float tree_sum(float value) {
  extern __shared__ float values[];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  for (int half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) values[threadIdx.x] += values[threadIdx.x + half];
    __syncthreads();
  }
  return values[0];
}

// A block a feature. The kernel is right; the two launches below are not.
__global__ void tree_statistics(Operands a, Partials whole) {
  const float* z = a.y + blockIdx.x;
  float sum = 0, m2 = 0;
  for (int64_t row = threadIdx.x; row < a.batch; row += blockDim.x) sum += z[row * a.out];
  const float mean = tree_sum(sum) / a.batch;
  for (int64_t row = threadIdx.x; row < a.batch; row += blockDim.x)
    m2 += (z[row * a.out] - mean) * (z[row * a.out] - mean);
  m2 = tree_sum(m2);
  if (threadIdx.x == 0) whole.mean[blockIdx.x] = mean, whole.m2[blockIdx.x] = m2;
}

Partials uneven_tree(const Problem& p) {
  const Partials whole = Partials::allocate(p, p.batch);
  // FAULT uneven_tree: halving an odd count drops a value
  const int threads = at_most(p.batch, 1024);
  tree_statistics<<<p.out, threads, threads * sizeof(float), stream_of(p)>>>(Operands(p), whole);
  return whole;
}

Partials unsized_shared(const Problem& p) {
  const Partials whole = Partials::allocate(p, p.batch);
  // FAULT unsized_shared: 0 bytes of shared memory
  tree_statistics<<<p.out, 1024, 0, stream_of(p)>>>(Operands(p), whole);
  return whole;
}

// A thread a feature, which already leaves nothing to reduce.
__global__ void mixed_statistics(Operands a, Partials whole) {
  const int64_t feature = thread_index(), rows = feature < a.out ? a.batch : 0;
  const int features = at_most(blockDim.x, a.out - blockIdx.x * blockDim.x);
  float sum = 0, m2 = 0;
  for (int64_t row = 0; row < rows; ++row) sum += a.y[row * a.out + feature];
  // FAULT mixed_features: the block's threads hold different features
  const float mean = tree_sum(sum) / features / a.batch;
  for (int64_t row = 0; row < rows; ++row)
    m2 += (a.y[row * a.out + feature] - mean) * (a.y[row * a.out + feature] - mean);
  m2 = tree_sum(m2) / features;
  if (feature < a.out) whole.mean[feature] = mean, whole.m2[feature] = m2;
}

Partials mixed_features(const Problem& p) {
  const Partials whole = Partials::allocate(p, p.batch);
  mixed_statistics<<<ceil_div(p.out, 32), 32, 32 * sizeof(float), stream_of(p)>>>(Operands(p), whole);
  return whole;
}

const Kernel kernels[] = {
    {"uneven_tree", Model::kScaleBatchNorm, batchnorm_in_steps<uneven_tree>},
    {"unsized_shared", Model::kScaleBatchNorm, batchnorm_in_steps<unsized_shared>},
    {"mixed_features", Model::kScaleBatchNorm, batchnorm_in_steps<mixed_features>},
};

}  // namespace
}  // namespace fuselab
