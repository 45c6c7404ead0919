// Problems so small that the time is all latency: one launch of plain fp32, with as few dependent loads as possible.
//
// A block takes four features of the whole batch, so an epilogue that normalises ends inside it. A warp takes four rows
// of those and a share of the columns; then warp f finishes feature f. A gate's block takes both sides of two features.
#pragma once

#include "cuda/common/device.cuh"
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

// A lane's rows of one feature, which are 32 apart.
struct Column {
  float values[kSmallBatch / 32];
  int batch;

  template <class Visit>
  __device__ void for_each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSmallBatch / 32; ++i)
      if (const int row = 32 * i + threadIdx.x % 32; row < batch) visit(row, values[i]);
  }
};

// Returns the function that applies an epilogue's second half to a warp's Column, if it has one.
template <class Epilogue>
__device__ auto second_half_of(const Epilogue& epilogue, int feature) {
  if constexpr (Epilogue::kNormalises) {
    const auto factors_from = epilogue.factors_of(feature);
    const auto track = epilogue.tracker_of(feature);
    return [=, &epilogue](Column& column) {
      float total = 0, squares = 0;
      column.for_each_row([&](int, float value) { total += value; });
      const float mean = warp_sum(total) / column.batch;
      column.for_each_row([&](int, float value) { squares += (value - mean) * (value - mean); });
      const float m2 = warp_sum(squares);
      const auto factors = factors_from(mean, m2);
      column.for_each_row([&](int, float& value) { value = epilogue.normalise(value, factors); });
      if (threadIdx.x == 0) track(mean, m2);
    };
  } else {
    return [](Column&) {};
  }
}

// The block is 32 lanes x groups of rows x shares of the columns. For a gate, `a.out` counts the columns of z.
template <bool kAligned, class Epilogue>
__global__ __launch_bounds__(1024) void small_gemm(Operands a, Epilogue epilogue) {
  constexpr int kSides = sides_of(Epilogue::kGate), kEach = 4 / kSides;  // features of y in a block
  __shared__ float shares[32][16];
  const int batch = a.batch, in = a.in, out = a.out / kSides;
  const int lane = threadIdx.x, warp = threadIdx.z * blockDim.y + threadIdx.y;
  const auto feature_at = [&](int place) -> int { return min(blockIdx.x * kEach + place, out - 1); };
  const auto column_at = [&](int place, int side) -> int {
    return column_of(Epilogue::kGate, feature_at(place), side, out);
  };
  const int feature = feature_at(warp % kEach);
  float biases[kSides];
#pragma unroll
  for (int side = 0; side < kSides; ++side) biases[side] = a.bias_of(column_at(warp % kEach, side));
  const auto apply = epilogue.of(feature);
  const auto finish = second_half_of(epilogue, feature);

  float sums[16] = {};
#pragma unroll 1
  for (int k = (threadIdx.z * 32 + lane) * 4; k < in; k += blockDim.z * 128) {
    Quad x[4], weight[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = Quad::load<kAligned>(a.x + (min(threadIdx.y * 4 + i, batch - 1) * in + k), in - k);
      weight[i] = Quad::load<kAligned>(a.weight + (column_at(i / kSides, i % kSides) * in + k), in - k);
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i % 16] += x[i / 4 % 4].v[i / 16] * weight[i % 4].v[i / 16];
  }
  const float sum = warp_sums(sums);
  if (lane % 2 == 0) shares[warp][lane / 2] = sum;
  __syncthreads();
  if (warp >= kEach || blockIdx.x * kEach + warp >= out) return;

  const auto sums_of = [&](int side) {
    Column z{{}, batch};
    const int place = kSides * warp + side;
#pragma unroll 1
    for (int share = 0; share < blockDim.z; ++share)
      z.for_each_row(
          [&](int row, float& value) { value += shares[share * blockDim.y + row / 4][row % 4 * 4 + place]; });
    z.for_each_row([&](int, float& value) { value += biases[side]; });
    return z;
  };
  Column y = sums_of(0);
  if constexpr (kSides == 2) {
    const Column b = sums_of(1);
    y.for_each_row([&](int row, float& value) { value = apply(value, b.values[row / 32], Place{row, true}); });
  } else {
    y.for_each_row([&](int row, float& value) { value = apply(value, Place{row, true}); });
  }
  finish(y);
  y.for_each_row([&](int row, float value) { a.y[row * out + feature] = value; });
}

template <class Epilogue>
void launch_small(const Problem& p, const SmallGrid& grid, Epilogue epilogue) {
  const bool aligned = rows_aligned(p.x, p.in) && rows_aligned(p.weight, p.in);
  const auto kernel = aligned ? small_gemm<true, Epilogue> : small_gemm<false, Epilogue>;
  kernel<<<grid.blocks, dim3(32, grid.groups, grid.shares), 0, stream_of(p)>>>(Operands(p), epilogue);
}

}  // namespace fuselab::tuned
