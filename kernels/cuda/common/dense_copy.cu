// The operands that einsum makes often have the batch as their innermost dimension. Copied value by value, each read
// would fetch a sector of its own. Here a tile passes through shared memory, so that reads and writes both coalesce.
#include <algorithm>

#include "cuda/common/dense_copy.h"
#include "cuda/common/device.cuh"

namespace fuselab {
namespace {

constexpr int kSide = 64, kThreadsDown = 4;

// A block copies a tile of `inner` by `columns`, for one place along `outer`.
template <bool kReadsAlongInner>
__global__ void copy_tiles(const float* from, float* to, Axis outer, Axis inner, Axis columns) {
  __shared__ float tile[kSide][kSide + 1];
  const unsigned across = ceil_div(columns.size, kSide), down = ceil_div(inner.size, kSide);
  const int64_t place = blockIdx.x / (across * down);
  const int64_t top = int64_t{blockIdx.x / across % down} * kSide, left = int64_t{blockIdx.x % across} * kSide;
  const int height = at_most(kSide, inner.size - top), width = at_most(kSide, columns.size - left);
  from += place * outer.from_stride + top * inner.from_stride + left * columns.from_stride;
  to += place * outer.to_stride + top * inner.to_stride + left;
#pragma unroll
  for (int line = 0; line < kSide; line += kThreadsDown) {
    const int row = kReadsAlongInner ? threadIdx.x : line + threadIdx.y;
    const int column = kReadsAlongInner ? line + threadIdx.y : threadIdx.x;
    const bool inside = row < height && column < width;
    tile[row][column] = inside ? __ldg(from + row * inner.from_stride + column * columns.from_stride) : 0.f;
  }
  __syncthreads();
#pragma unroll
  for (int line = 0; line < kSide; line += kThreadsDown) {
    const int row = line + threadIdx.y;
    if (row < height && threadIdx.x < width) to[row * inner.to_stride + threadIdx.x] = tile[row][threadIdx.x];
  }
}

}  // namespace

void dense_copy(const float* from, float* to, Axis matrices, Axis rows, Axis columns, void* stream) {
  Axis outer = matrices, inner = rows;
  if (matrices.size > 1 && matrices.from_stride < std::min(rows.from_stride, columns.from_stride))
    std::swap(outer, inner);
  const auto kernel = inner.from_stride < columns.from_stride ? copy_tiles<true> : copy_tiles<false>;
  const unsigned blocks = outer.size * ceil_div(inner.size, kSide) * ceil_div(columns.size, kSide);
  kernel<<<blocks, dim3(kSide, kThreadsDown), 0, static_cast<cudaStream_t>(stream)>>>(from, to, outer, inner, columns);
}

}  // namespace fuselab
