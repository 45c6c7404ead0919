// Small tools that every CUDA kernel here uses: grid arithmetic, reductions and guarded 16-byte accesses.
#pragma once

#include <cuda_runtime.h>

#include "problem.h"

namespace fuselab {

constexpr unsigned kAllLanes = ~0u;

__host__ __device__ constexpr int64_t at_most(int64_t a, int64_t b) { return a < b ? a : b; }

inline cudaStream_t stream_of(const Call& p) { return static_cast<cudaStream_t>(p.stream); }

// Programmatic dependent launch (PDL): from sm_90 on, a kernel's launch can overlap the end of the kernel before it.
// A kernel launched this way must call `wait_for_prior_grid` before it touches that kernel's data.
inline cudaLaunchAttribute dependent_launch_attribute() {
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

template <class... Arguments>
void launch_dependent(void (*kernel)(Arguments...), unsigned blocks, dim3 threads, const Call& p,
                      Arguments... arguments) {
  cudaLaunchAttribute attribute = dependent_launch_attribute();
  const cudaLaunchConfig_t config{dim3(blocks), threads,    0,
                                  stream_of(p), &attribute, __CUDA_ARCH_LIST__ >= 900 ? 1u : 0u};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

__device__ inline void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel start now, and not only as this one ends.
__device__ inline void let_next_grid_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The Linear layer's operands, in a form that a kernel can take by value.
template <class T>
struct OperandsOf {
  const T *x, *weight, *bias;
  T* y;
  int64_t batch, in, out;

  explicit OperandsOf(const ProblemOf<T>& p)
      : x(p.x), weight(p.weight), bias(p.bias), y(p.y), batch(p.batch), in(p.in), out(p.out) {}
  __device__ float bias_of(int64_t feature) const { return bias && feature < out ? float(bias[feature]) : 0.f; }
  __device__ Place place(int64_t row, int64_t feature) const {
    return {at_most(row, batch - 1), row < batch && feature < out};
  }
};

using Operands = OperandsOf<float>;

// Grids are one-dimensional, because the other dimensions end at 65,535 blocks.
inline unsigned count_tiles(const Call& p, int64_t rows, int64_t features) {
  return ceil_div(p.batch, rows) * ceil_div(p.out, features);
}

// The tile of the output that belongs to this block. Neighbouring blocks take neighbouring features.
struct Tile {
  int64_t group, row, feature;

  __device__ Tile(int64_t out, int64_t rows, int64_t features, unsigned index = blockIdx.x) {
    const unsigned across = ceil_div(out, features);
    group = index / across;
    row = group * rows;
    feature = index % across * features;
  }
};

__device__ inline int64_t thread_index() { return blockIdx.x * static_cast<int64_t>(blockDim.x) + threadIdx.x; }

template <class T>
__device__ T warp_sum(T value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// In a block of 32 x kHeight threads: the sum over the threads that share threadIdx.x, given to each of them.
template <int kHeight>
__device__ float column_sum(float value) {
  __shared__ float values[kHeight][32];
  __syncthreads();  // the previous call's readers
  values[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < kHeight; ++i) sum += values[i][threadIdx.x];
  return sum;
}

// Whether every row of a matrix starts on a multiple of kValues values, so that one access can take that many.
template <int kValues = 4, class T>
__host__ __device__ bool rows_aligned(const T* matrix, int64_t width) {
  return reinterpret_cast<uintptr_t>(matrix) % (kValues * sizeof(T)) == 0 && width % kValues == 0;
}

// Four neighbouring values of a row, as floats. `left` counts the row's values from there on: those past it read as
// zero. kAligned promises `rows_aligned`. It is a template argument because a branch around a load would wait for it.
// Without it the values may be kStride apart, which lets a warp's single-float accesses coalesce.
struct alignas(16) Quad {
  float v[4];

  template <class T>
  struct alignas(8) Halves {
    T v[4];
  };

  template <bool kAligned, int kStride = 1, class T>
  __device__ static Quad load(const T* from, int left) {
    Quad quad{};
    if constexpr (kAligned && sizeof(T) == sizeof(float)) {
      if (left > 0) reinterpret_cast<float4&>(quad) = *reinterpret_cast<const float4*>(from);
    } else if constexpr (kAligned) {
      uint2 bits{};
      if (left > 0) bits = *reinterpret_cast<const uint2*>(from);
      const Halves<T>& halves = reinterpret_cast<Halves<T>&>(bits);
      quad = {halves.v[0], halves.v[1], halves.v[2], halves.v[3]};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i * kStride < left) quad.v[i] = from[i * kStride];
    }
    return quad;
  }

  // It uses the intrinsic, because the compiler may split a plain assignment into four stores.
  template <bool kAligned, int kStride = 1, class T>
  __device__ void store(T* to, int left) const {
    if constexpr (kAligned && sizeof(T) == sizeof(float)) {
      if (left > 0) __stwb(reinterpret_cast<float4*>(to), make_float4(v[0], v[1], v[2], v[3]));
    } else if constexpr (kAligned) {
      const Halves<T> halves{T(v[0]), T(v[1]), T(v[2]), T(v[3])};
      if (left > 0) __stwb(reinterpret_cast<uint2*>(to), reinterpret_cast<const uint2&>(halves));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i * kStride < left) to[i * kStride] = T(v[i]);
    }
  }
};

}  // namespace fuselab
