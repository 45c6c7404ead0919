// The two half types, as they lie in memory. Each is made from a float by rounding to nearest, and reads as a float.
#pragma once

#include <cstdint>

#include "traced/math.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace fuselab {

#ifdef __CUDACC__
using Bf16 = __nv_bfloat16;
using Fp16 = __half;
#else
// The CPU's conversions are written in integers and selects, because GCC vectorises no loop with its own half types.
FUSELAB_INLINE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
FUSELAB_INLINE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Drops the last kBits bits, and rounds to nearest. A tie goes to the even neighbour.
template <int kBits>
FUSELAB_INLINE uint32_t without_last(uint32_t bits) {
  constexpr uint32_t kJustUnderHalf = (1 << (kBits - 1)) - 1;
  return (bits + kJustUnderHalf + (bits >> kBits & 1)) >> kBits;
}

// The upper half of a float.
struct Bf16 {
  static constexpr uint32_t kNan = 0x7fc0;
  uint16_t bits;

  Bf16() = default;
  FUSELAB_INLINE explicit Bf16(float value) : bits(value != value ? kNan : without_last<16>(bits_of(value))) {}
  FUSELAB_INLINE operator float() const { return float_of(uint32_t{bits} << 16); }
};

// A sign, 5 bits of exponent and 10 of fraction.
struct Fp16 {
  static constexpr uint32_t kSign = 0x8000, kSmallestNormal = 0x0400, kInfinity = 0x7c00, kNan = 0x7e00;
  static constexpr int kFewerBits = 13;                  // of fraction than a float has
  static constexpr uint32_t kRebias = (127 - 15) << 23;  // what a float's exponent is larger by
  uint16_t bits;

  Fp16() = default;
  FUSELAB_INLINE explicit Fp16(float value) {
    const float size = fabsf(value);
    const uint32_t normal = without_last<kFewerBits>(bits_of(size) - kRebias);
    const uint32_t subnormal = bits_of(size + 0.5f) - bits_of(0.5f);  // floats near 0.5 are 2^-24 apart, as these are
    const uint32_t finite = size < 0x1p-14f ? subnormal : normal;
    const uint32_t unbounded = value != value ? kNan : kInfinity;
    bits = (bits_of(value) >> 16 & kSign) | (size < 65520.f ? finite : unbounded);
  }

  FUSELAB_INLINE operator float() const {
    const uint32_t size = bits & ~kSign;
    const uint32_t normal = (size << kFewerBits) + kRebias;
    const uint32_t subnormal = bits_of(static_cast<int>(size) * 0x1p-24f);
    const uint32_t finite = size < kSmallestNormal ? subnormal : normal;
    const uint32_t unbounded = normal | bits_of(INFINITY);
    return float_of((bits & kSign) << 16 | (size < kInfinity ? finite : unbounded));
  }
};
#endif

namespace math {

// A cast to a half type, in an epilogue that goes on computing in floats.
template <class Half>
FUSELAB_INLINE float rounded(float value) {
  return Half(value);
}

}  // namespace math
}  // namespace fuselab
