// Outputs of the Linear layer in float64, one at a time or as a tile. Both are right for any range, and for Inf and
// NaN.
#pragma once

#include "cuda/common/device.cuh"

namespace fuselab::tuned {

// The columns that a work item sums: all of them, or one split's.
struct Columns {
  int first, end;
};

// x or the weight, by rows of `in` values, however it lies in memory.
struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;
  int rows;
  bool aligned;            // row-major, with every row on a 16-byte boundary
  bool in_halves = false;  // its rows are numbered by turns from its two halves, as for WeightInHalves

  Matrix(const float* data, int64_t rows, int64_t in, bool transposed)
      : data(data),
        row_stride(transposed ? 1 : in),
        column_stride(transposed ? rows : 1),
        rows(rows),
        aligned(!transposed && rows_aligned(data, in)) {}

  // Where in memory the row of that number lies.
  __device__ int stored(int number) const { return in_halves ? number / 2 + number % 2 * (rows / 2) : number; }

  // Rows past the edge repeat the last one; their outputs are never stored.
  __device__ const float* row(int number) const { return data + stored(min(number, rows - 1)) * row_stride; }
  __device__ float at(const float* row, int column) const { return __ldg(row + column * column_stride); }

  // Four values from `column` on, with zeros from `end` on.
  template <bool kAligned>
  __device__ Quad quad(const float* row, int column, int end) const {
    Quad quad;
    if constexpr (kAligned) {
      quad = Quad::load<true>(row + column, end - column);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) quad.v[i] = column + i < end ? at(row, column + i) : 0.f;
    }
    return quad;
  }
};

// One dot product, by a whole warp. It gives up and returns false as soon as it meets a term larger than `enough`.
template <bool kAligned>
__device__ __forceinline__ bool fp64_dot(double& sum, const Matrix& x, const Matrix& weight, Columns columns, int row,
                                         int feature, float enough) {
  constexpr int kInFlight = kAligned ? 8 : 4;
  const float *x_row = x.row(row), *weight_row = weight.row(feature);
  sum = 0;
#pragma unroll 1
  for (int start = columns.first; start < columns.end; start += 128 * kInFlight) {
    Quad xs[kInFlight], weights[kInFlight];
#pragma unroll
    for (int i = 0, k = start + threadIdx.x % 32 * 4; i < kInFlight; ++i, k += 128)
      xs[i] = x.quad<kAligned>(x_row, k, columns.end), weights[i] = weight.quad<kAligned>(weight_row, k, columns.end);
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i)
      largest = fmaxf(largest, fabsf(xs[i / 4].v[i % 4] * weights[i / 4].v[i % 4]));
    if (__any_sync(kAllLanes, largest > enough)) return false;
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) sum += double{xs[i / 4].v[i % 4]} * weights[i / 4].v[i % 4];
  }
  sum = warp_sum(sum);
  return true;
}

// d += a b^T on the fp64 tensor cores, for 16 features, 8 rows and 16 columns.
__device__ __forceinline__ void dmma(double* d, const double (&a)[8], const Quad& b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7,%8,%9,%10,%11},"
      " {%12,%13,%14,%15}, {%0,%1,%2,%3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]), "d"(double{b.v[0]}),
        "d"(double{b.v[1]}), "d"(double{b.v[2]}), "d"(double{b.v[3]}));
}

// A warp's 16 features times 2 kCount rows from `first_row` on. `feature` is the first of this thread's two, and
// `sums` comes out in wgmma's order. The operands come straight from global memory: each register is loaded again
// as soon as it has been used, a whole iteration before it is needed. So the first iteration multiplies zeros.
template <bool kAligned, int kCount>
__device__ __forceinline__ void fp64_tile(double (&sums)[kCount], const Matrix& x, const Matrix& weight,
                                          Columns columns, int first_row, int feature) {
  constexpr int kGroups = kCount / 4, kAhead = kAligned ? 2 : 1;  // steps of 16 columns
  const float *x_rows[kGroups], *weight_rows[] = {weight.row(feature), weight.row(feature + 1)};
#pragma unroll
  for (int group = 0; group < kGroups; ++group) x_rows[group] = x.row(first_row + 8 * group + threadIdx.x % 32 / 4);
  Quad xs[kAhead][kGroups] = {}, weights[kAhead][2] = {};
#pragma unroll 1
  for (int start = columns.first; start < columns.end + 16 * kAhead; start += 16 * kAhead)
#pragma unroll
    for (int step = 0; step < kAhead; ++step) {
      const int column = start + 16 * step + threadIdx.x % 4 * 4;
      double a[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) a[i] = weights[step][i % 2].v[i / 2];
#pragma unroll
      for (int side = 0; side < 2; ++side)
        weights[step][side] = weight.quad<kAligned>(weight_rows[side], column, columns.end);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        dmma(sums + 4 * group, a, xs[step][group]);
        xs[step][group] = x.quad<kAligned>(x_rows[group], column, columns.end);
      }
    }
}

}  // namespace fuselab::tuned
