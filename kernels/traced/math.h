// The functions that generated epilogues call, with PyTorch's results for NaN, Inf and negative arguments.
// The rest are the C library's and CUDA's own, in their accurate forms.
#pragma once

#include <cmath>

#include "cpu/common/exponential.h"

#ifdef __CUDACC__
#define FUSELAB_INLINE __device__ __forceinline__
#define FUSELAB_LAMBDA
#else
#define FUSELAB_INLINE inline __attribute__((always_inline))
#define FUSELAB_LAMBDA __attribute__((always_inline))  // or a long one would not be vectorised
#endif

// glibc has vector forms of these, good to 4 ulp, but declares them only under -ffast-math, which would break NaN.
#if !defined(__CUDACC__) && !defined(__clang__) && defined(__x86_64__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define VECTORISED(name, ...) extern "C" __attribute__((simd("notinbranch"))) float name(__VA_ARGS__) noexcept
// clang-format off
VECTORISED(expf, float); VECTORISED(exp2f, float); VECTORISED(expm1f, float); VECTORISED(erff, float); VECTORISED(erfcf, float);
VECTORISED(logf, float); VECTORISED(log2f, float); VECTORISED(log10f, float); VECTORISED(log1pf, float);
VECTORISED(sinf, float); VECTORISED(cosf, float); VECTORISED(tanf, float);
VECTORISED(asinf, float); VECTORISED(acosf, float); VECTORISED(atanf, float);
VECTORISED(sinhf, float); VECTORISED(coshf, float); VECTORISED(tanhf, float);
VECTORISED(asinhf, float); VECTORISED(acoshf, float); VECTORISED(atanhf, float);
VECTORISED(powf, float, float); VECTORISED(atan2f, float, float); VECTORISED(hypotf, float, float);
// clang-format on
#endif

namespace fuselab::math {

// A product that is always rounded, as PyTorch's is. The compiler would merge `a * b` into a sum that uses it, and
// `t - floorf(t)` would then see two values of t. No compiler merges an FMA into another.
FUSELAB_INLINE float multiply(float a, float b) {
#if defined(__CUDACC__)
  return __fmul_rn(a, b);
#elif defined(__FP_FAST_FMAF)
  return fmaf(a, b, -0.f);
#else
  return a * b;
#endif
}

// CUDA's own division calls a subroutine for rare operands, and that branch keeps neighbouring values from
// overlapping. div.full has none. It is good to 2 ulp over the whole range, and is what torch.compile uses.
FUSELAB_INLINE float divide(float a, float b) {
#ifdef __CUDACC__
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif
}

// fmaxf and fminf would drop a NaN.
FUSELAB_INLINE float maximum(float a, float b) { return (a > b) | (a != a) ? a : b; }
FUSELAB_INLINE float minimum(float a, float b) { return (a < b) | (a != a) ? a : b; }
FUSELAB_INLINE float sign(float a) { return a > 0 ? 1.f : a < 0 ? -1.f : 0.f; }

// On a GPU these are the hardware's exp2 and reciprocal, as in torch.compile. Its error is that of an ulp or two in
// `a`. Both flush subnormals, which saves half their instructions. The factor of 4 keeps the result out of that range.
FUSELAB_INLINE float sigmoid(float a) {
#ifdef __CUDACC__
  float power, fourfold;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(a * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(fourfold) : "f"(fmaf(power, 0.25f, 0.25f)));
  return multiply(fourfold, 0.25f);
#else
  return 1.f / one_plus_exp(-a);
#endif
}

// PyTorch writes it as a division, which on a GPU would take twice the instructions.
FUSELAB_INLINE float silu(float a) {
#ifdef __CUDACC__
  return multiply(a, sigmoid(a));
#else
  return a / (1.f + expf(-a));
#endif
}

// On a GPU it is good to 2 ulp, and is what PyTorch uses.
FUSELAB_INLINE float rsqrt(float a) {
#ifdef __CUDACC__
  return rsqrtf(a);
#else
  return 1.f / sqrtf(a);
#endif
}

// Python's %: the result has the sign of the divisor.
FUSELAB_INLINE float remainder(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python's //. floorf(a / b) would be one too large where the quotient rounds up to a whole number.
FUSELAB_INLINE float floor_divide(float a, float b) {
  const float rest = fmodf(a, b), quotient = rintf((a - rest) / b);
  return b == 0 ? a / b : rest != 0 && (rest < 0) != (b < 0) ? quotient - 1 : quotient;
}

}  // namespace fuselab::math
