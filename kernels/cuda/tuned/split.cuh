// An fp32 value as two fp16 values: scaled by a power of two, it is hi + lo to 22 bits.
//
// Among values that share a scale, anything below 2^-39 of the largest underflows in fp16.
// fallback.cuh finds the outputs in which that could show, and computes them again.
#pragma once

#include <cuda_fp16.h>

#include "cuda/tuned/underflow.cuh"

namespace fuselab::tuned {

// The power of two that brings a group's largest magnitude into [2^14, 2^15), and its inverse.
struct Scale {
  static constexpr int kLeastExponent = 15;  // biased; below it the factor would not be a normal float
  float up, down;

  __device__ explicit Scale(float largest) {
    const int exponent = max(__float_as_int(largest) & 0x7F800000, kLeastExponent << 23);
    up = __uint_as_float((268u << 23) - exponent);
    down = __int_as_float(exponent - (14 << 23));
  }
};

__device__ inline float largest_of(float4 v, float largest) {
  return fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
}

__device__ inline void split_pair(float a, float b, float up, uint32_t& hi, uint32_t& lo) {
  const __half2 high = __floats2half2_rn(a * up, b * up);
  const __half2 low = __floats2half2_rn(fmaf(a, up, -__low2float(high)), fmaf(b, up, -__high2float(high)));
  hi = reinterpret_cast<const uint32_t&>(high), lo = reinterpret_cast<const uint32_t&>(low);
}

// Among 32 columns, the quad that lane t of four gives to the first or the second MMA of 16.
// A dot product's terms may come in any order, and this order reads the weight without bank conflicts.
__device__ constexpr int quad_for(int t, int second) { return t % 2 + t / 2 * 4 + second * 2; }

// What one thread has seen of a row of x, for the row's error bound.
struct RowSummary {
  float squares = 0;
  SmallValues small;

  // Underflow in the weight multiplies every value of this row. Underflow in this row affects only its small values,
  // each of which counts as the row's largest.
  __device__ void add(float value, const Scale& scale, int column) {
    const float size = fabsf(value) * scale.up;
    const bool is_small = value != 0 && size < kFullPrecision;
    squares += is_small ? 0x1p29f : size * size;
    small.note(is_small, column);
  }
};

// A value for each row of x, then zeros up to a whole tile.
struct RowScales {
  // Underflow loses up to 2^-39 of a scale. An output 2^21 times larger than that has lost no more than fp32 sums do.
  static constexpr float kTrustedShare = 0x1p-18f;
  float* down;
  // An output is suspect if it is under this times its feature's largest weight.
  // The sign is negative if the row has small values, and it is NaN if the row has one.
  float* error_bound;
  SmallList* small;  // written only for the rows that have any

  __device__ RowScales from(int64_t row) const { return {down + row, error_bound + row, small + row}; }

  __device__ void write(int64_t row, float largest, float squares, int small_count) const {
    const float scale = Scale(largest).down, bound = fmaxf(kTrustedShare * sqrtf(squares) * scale, 0x1p-149f);
    down[row] = scale, error_bound[row] = isnan(squares) ? squares : largest == 0 ? 0.f : small_count ? -bound : bound;
    if (small_count) small[row].finish(small_count);
  }
};

// x, split with one scale a row. Rows are padded with zeros to whole groups of 32 columns.
struct SplitX {
  __half *hi, *lo;   // [matrices, batch, pitch]
  RowScales scales;  // [matrices, padded_rows]
  int64_t pitch, padded_rows;
  bool permuted;  // each group is in the order of quad_for
  int64_t x_stride;

  // Moves this and `a` on to the block's matrix. The kernels that split have a matrix for each blockIdx.y.
  __device__ void go_to_own_matrix(Operands& a) {
    a.x += blockIdx.y * x_stride;
    hi += blockIdx.y * a.batch * pitch;
    lo += blockIdx.y * a.batch * pitch;
    scales = scales.from(blockIdx.y * padded_rows);
  }
};

// Memory that the GEMM needs cleared. The kernel that splits x does it, which saves a launch.
struct ToClear {
  int4* memory;
  int64_t count;

  __device__ void operator()(const SplitX& split, int64_t batch) const {
    const unsigned threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x, blocks = int64_t{gridDim.y} * gridDim.x;
#pragma unroll 1
    for (int64_t i = block * threads + thread; i < count; i += blocks * threads) memory[i] = {};
    if (blockIdx.x == 0)
#pragma unroll 1
      for (int64_t i = batch + thread; i < split.padded_rows; i += threads)
        split.scales.down[i] = split.scales.error_bound[i] = 0;
  }
};

// These launch the kernels that split x. The first calls the second if x is transposed.
FUSELAB_EXPORT SplitX split_x(const Problem& p, int tile_rows, ToClear clear);
void split_transposed(const Problem& p, const SplitX& split, ToClear clear);

}  // namespace fuselab::tuned
