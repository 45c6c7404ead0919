// The fp64 fallback: finds the outputs in which underflow or overflow in the fp16 halves could show, and computes them
// again. Each test costs more than the one before, and sees only what that one left:
//   1. A whole warp passes if its smallest output is above its largest error bound. On dense data nearly all do.
//   2. An output passes if it is finite and above its own bound.
//   3. An output passes if every small value of its row and of its feature is multiplied by zero, which clears the
//      true zeros of sparse data. It also passes if one of its operands is NaN, since then so is the right output.
//   4. An output passes if one of its terms is above its bound: it is then small only because its terms cancel.
// With split-K each split does this for its own partial sums, so the fallback fills the GPU as the main loop does.
#pragma once

#include "cuda/tuned/true_zeros.cuh"

namespace fuselab::tuned {

// Computes as a tile each word of `redo` that has more outputs than would be quicker one by one, and clears it.
template <int kRows>
__device__ __forceinline__ void recompute_tiles(float* z, Mask<kRows>& redo, const Operands& a,
                                                const Fallback& fallback, const Share& share) {
  using F = Fragment<kRows>;
  constexpr int kBits = Mask<kRows>::kBits, kFew = 24;
  const int feature = share.feature + F::first_feature(threadIdx.x);
  const Matrix &x = fallback.x, &weight = fallback.weight;
#pragma unroll 1
  for (int w = 0; w < Mask<kRows>::kWords; ++w) {
    if (__reduce_add_sync(kAllLanes, __popc(redo.word[w])) <= kFew) continue;
    double sums[kBits] = {};
    if (x.aligned && weight.aligned)
      fp64_tile<true>(sums, x, weight, share.columns, share.row + 64 * w, feature);
    else
      fp64_tile<false>(sums, x, weight, share.columns, share.row + 64 * w, feature);
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit)
      z[kBits * w + bit] = sums[bit] + share.bias_of(a, fallback, feature + F::side_of(bit));
    redo.word[w] = 0;
  }
}

// Test 4, on the way to each output's float64 value.
template <int kRows>
__device__ __forceinline__ void recompute_singly(Fragment<kRows>& f, Mask<kRows> redo, uint32_t finite,
                                                 const Operands& a, const Fallback& fallback, const Share& share) {
  using F = Fragment<kRows>;
  constexpr int kWords = Mask<kRows>::kWords;
  while (true) {
    uint32_t mine = ~0u;  // this thread's first output, as index * 32 + lane
#pragma unroll
    for (int w = kWords - 1; w >= 0; --w)
      if (redo.word[w]) mine = (w * 32 + __ffs(redo.word[w]) - 1) * 32 + threadIdx.x % 32;
    const uint32_t next = __reduce_min_sync(kAllLanes, mine);
    if (next == ~0u) return;
    const int thread = threadIdx.x / 32 * 32 + next % 32, index = next / 32;
    const int row = share.row + F::first_row(thread) + F::row_of(index);
    const int feature = share.feature + F::first_feature(thread) + F::side_of(index);
    const Matrix &x = fallback.x, &weight = fallback.weight;
    const float largest = !(finite >> index % 32 & 1) ? NAN
                          : F::side_of(index)         ? f.largest_weight[1]
                                                      : f.largest_weight[0];
    const float bound = fabsf(fallback.scales.error_bound[row]) * __shfl_sync(kAllLanes, largest, next % 32);
    double sum;
    const bool needed = x.aligned && weight.aligned
                            ? fp64_dot<true>(sum, x, weight, share.columns, row, feature, bound)
                            : fp64_dot<false>(sum, x, weight, share.columns, row, feature, bound);
    const int done = next == mine ? index : -1;
    if (needed) {
      const float exact = sum + share.bias_of(a, fallback, feature);
#pragma unroll  // registers cannot be indexed at run time
      for (int i = 0; i < F::kCount; ++i) f.value[i] = i == done ? exact : f.value[i];
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) redo.word[w] &= redo.word[w] - (done >> 5 == w);
  }
}

// Test 3 and the tiles need many registers, so the outputs wait in local memory meanwhile.
template <int kRows>
__device__ __forceinline__ Mask<kRows> check_many(Fragment<kRows>& f, Mask<kRows> redo, uint32_t finite,
                                                  const Operands& a, const Fallback& fallback, const Share& share) {
  // Copied as they are, the accumulators would have to lie in aligned groups of four registers, and the main loop
  // would spill. The compiler does not know that this factor is 1.
  const float one = a.batch > 0;
  alignas(16) float z[Fragment<kRows>::kCount];
#pragma unroll
  for (int i = 0; i < f.kCount; ++i) z[i] = f.value[i] * one;
  asm volatile("" ::"l"(z) : "memory");
  clear_unaffected(redo, finite, f.largest_weight, a, fallback, share);
  recompute_tiles(z, redo, a, fallback, share);
  asm volatile("" ::"l"(z) : "memory");
#pragma unroll
  for (int i = 0; i < f.kCount; ++i) f.value[i] = z[i] * one;
  return redo;
}

// Turns accumulators into this share of z = x W^T + b.
template <int kRows>
__device__ __forceinline__ void rescale_and_check(Fragment<kRows>& f, const Operands& a, const Fallback& fallback,
                                                  const Share& share) {
  using F = Fragment<kRows>;
  const int first_row = share.row + F::first_row(threadIdx.x), feature = share.feature + F::first_feature(threadIdx.x);
  const float bias[2] = {fallback.bias_of(a, feature), fallback.bias_of(a, feature + 1)};
  const auto added = [&](int side) { return share.columns.first ? 0.f : bias[side]; };
  for (float& largest : f.largest_weight)
    if (largest > 0) largest = fmaxf(largest, __int_as_float(Scale::kLeastExponent << 23));

  const float *down = fallback.scales.down + first_row, *bounds = fallback.scales.error_bound + first_row;
  unsigned bits = 0;  // magnitudes order as their bits do, and a NaN comes out largest
#pragma unroll
  for (int row = 0; row < kRows; row += 32)
    bits = max(bits, __float_as_uint(fabsf(fallback.scales.error_bound[share.row + row + threadIdx.x % 32])));
  float least[2] = {INFINITY, INFINITY}, zero_if_finite[2] = {};
#pragma unroll
  for (int first = 0; first < F::kCount; first += 4) {
    const float2 two_rows = __ldca(reinterpret_cast<const float2*>(down + F::row_of(first)));
#pragma unroll
    for (int i = first; i < first + 4; ++i) {
      const int side = F::side_of(i);
      f.value[i] = fmaf(f.value[i], i % 2 ? two_rows.y : two_rows.x, added(side));
      least[side] = fminf(least[side], fabsf(f.value[i]));
      zero_if_finite[side] = fmaf(f.value[i], 0.f, zero_if_finite[side]);
    }
  }
  const float largest_bound = __uint_as_float(__reduce_max_sync(kAllLanes, bits));
  const auto passes = [&](int side) {
    return fmaxf(least[side], fabsf(bias[side])) + zero_if_finite[side] >= largest_bound * f.largest_weight[side];
  };
  if (__builtin_expect(__all_sync(kAllLanes, passes(0) && passes(1)), true)) return;

  using M = Mask<kRows>;
  M redo;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const float size = fabsf(f.value[i] - added(F::side_of(i))) + fabsf(bias[F::side_of(i)]);
    const float trusted = fabsf(__ldca(bounds + F::row_of(i))) * f.largest_weight[F::side_of(i)];
    if (!(size >= trusted && size < INFINITY)) redo.word[i / 32] |= 1u << i % 32;
  }
  const uint32_t inside = M::sides([&](int side) { return feature + side < a.out; });
#pragma unroll
  for (int w = 0; w < M::kWords; ++w) redo.word[w] &= inside & M::first(a.batch - first_row - 64 * w);
  const uint32_t finite = M::sides([&](int side) { return zero_if_finite[side] == 0; });
  if (__reduce_add_sync(kAllLanes, redo.count()) > 4) redo = check_many(f, redo, finite, a, fallback, share);
  recompute_singly(f, redo, finite, a, fallback, share);
}

}  // namespace fuselab::tuned
