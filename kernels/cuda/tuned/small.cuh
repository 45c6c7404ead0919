// Problems so small that the time is all latency: one launch of plain fp32, with as few dependent loads as possible.
//
// A block takes four features of the whole batch, so BatchNorm too ends inside it. A warp takes four rows of those
// and a share of the columns; then warp f finishes feature f.
#pragma once

#include "cuda/common/epilogues.cuh"
#include "cuda/tuned/plan.h"

namespace fuselab::tuned {

// Sums 16 values over the warp, halving their number at each exchange. Lanes 2 i and 2 i + 1 return sum i.
__device__ inline float warp_sums(float (&values)[16]) {
#pragma unroll
  for (int half = 8; half > 0; half /= 2) {
    const bool upper = threadIdx.x & 2 * half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = upper ? values[i + half] : values[i], given = upper ? values[i] : values[i + half];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, 2 * half);
    }
  }
  return values[0] + __shfl_xor_sync(kAllLanes, values[0], 1);
}

// The block is 32 lanes x groups of rows x shares of the columns.
template <bool kAligned, class Epilogue>
__global__ __launch_bounds__(1024) void small_gemm(Operands a, Epilogue epilogue) {
  __shared__ float shares[32][16];
  const int batch = a.batch, in = a.in, out = a.out, lane = threadIdx.x, warp = threadIdx.z * blockDim.y + threadIdx.y;
  const int feature = min(blockIdx.x * 4 + warp % 4, out - 1);
  const float bias = a.bias_of(feature);
  const auto apply = epilogue.of(feature);
  FeatureNorm mine;
  if constexpr (Epilogue::kStatistics) mine = FeatureNorm(epilogue.norm, feature);

  float sums[16] = {};
#pragma unroll 1
  for (int k = (threadIdx.z * 32 + lane) * 4; k < in; k += blockDim.z * 128) {
    Quad x[4], weight[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = Quad::load<kAligned>(a.x + (min(threadIdx.y * 4 + i, batch - 1) * in + k), in - k);
      weight[i] = Quad::load<kAligned>(a.weight + (min(blockIdx.x * 4 + i, out - 1) * in + k), in - k);
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i % 16] += x[i / 4 % 4].v[i / 16] * weight[i % 4].v[i / 16];
  }
  const float sum = warp_sums(sums);
  if (lane % 2 == 0) shares[warp][lane / 2] = sum;
  __syncthreads();
  if (warp >= 4 || blockIdx.x * 4 + warp >= out) return;

  float z[kSmallBatch / 32] = {};
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kSmallBatch / 32; ++i)
      if (32 * i + lane < batch) visit(32 * i + lane, z[i]);
  };
#pragma unroll 1
  for (int share = 0; share < blockDim.z; ++share)
    for_each_row([&](int row, float& value) { value += shares[share * blockDim.y + row / 4][row % 4 * 4 + warp]; });
  for_each_row([&](int row, float& value) { value = apply(value + bias, {row, true}); });

  if constexpr (Epilogue::kStatistics)
    if (epilogue.norm.training) {
      float total = 0, squares = 0;
      for_each_row([&](int, float value) { total += value; });
      const float mean = warp_sum(total) / batch;
      for_each_row([&](int, float value) { squares += (value - mean) * (value - mean); });
      const float m2 = warp_sum(squares);
      const Affine affine = mine.affine(epilogue.norm, mean, m2 / batch);
      for_each_row([&](int, float& value) { value = affine(value); });
      if (lane == 0) mine.track(epilogue.norm, feature, mean, m2, batch);
    }
  for_each_row([&](int row, float value) { a.y[row * out + feature] = value; });
}

template <class Epilogue>
void launch_small(const Problem& p, const SmallGrid& grid, Epilogue epilogue) {
  const bool aligned = rows_aligned(p.x, p.in) && rows_aligned(p.weight, p.in);
  const auto kernel = aligned ? small_gemm<true, Epilogue> : small_gemm<false, Epilogue>;
  kernel<<<grid.blocks, dim3(32, grid.groups, grid.shares), 0, stream_of(p)>>>(Operands(p), epilogue);
}

}  // namespace fuselab::tuned
