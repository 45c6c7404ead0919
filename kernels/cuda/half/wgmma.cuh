// wgmma on bf16 or fp16 operands that both lie in shared memory, and the store that transposes its result.
#pragma once

#include <type_traits>

#include "cuda/tuned/ptx.cuh"
#include "traced/half_types.h"

namespace fuselab::ptx {

// The last three arguments are the numbers of the operands that follow the accumulators.
#define FUSELAB_TYPED_WGMMA(shape_and_types, count, adding, descriptors, layouts)                               \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " adding ", 0; wgmma.mma_async.sync.aligned." shape_and_types \
               " {" FUSELAB_R##count "}, " descriptors ", add, 1, 1, " layouts ";}"                             \
               : FUSELAB_D##count("+f", 0)                                                                      \
               : "r"(int{adds}), "l"(swizzled(a)), "l"(swizzled(b)), "n"(int{kATransposed}), "n"(int{kBTransposed}))
#define FUSELAB_HALF_WGMMA(shape, count, ...)                        \
  if constexpr (kCount == count && std::is_same_v<T, Bf16>)          \
    FUSELAB_TYPED_WGMMA(shape ".f32.bf16.bf16", count, __VA_ARGS__); \
  if constexpr (kCount == count && std::is_same_v<T, Fp16>)          \
  FUSELAB_TYPED_WGMMA(shape ".f32.f16.f16", count, __VA_ARGS__)

// d += a b^T, or d = a b^T, for a warpgroup. a is 64 x 16 and b is 2 kCount x 16, each given by its descriptor.
template <class T, int kCount, bool kATransposed, bool kBTransposed>
__device__ __forceinline__ void wgmma_of_halves(float* d, uint32_t a, uint32_t b, bool adds) {
  static_assert(kCount == 32 || kCount == 64, "no wgmma is spelled out for this width");
  FUSELAB_HALF_WGMMA("m64n64k16", 32, "%32", "%33, %34", "%35, %36");
  FUSELAB_HALF_WGMMA("m64n128k16", 64, "%64", "%65, %66", "%67, %68");
}

// Rounds two floats to a half type, and returns them as they lie in memory.
template <class T>
__device__ uint32_t packed(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// A warp stores the transposes of four 8 x 8 matrices, which it holds as wgmma holds its sums.
// Lane 8 m + r gives the address of row r of transpose m.
__device__ inline void store_transposed(uint32_t to, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace fuselab::ptx
