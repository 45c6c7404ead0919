// Stores a tile straight from the accumulators' layout.
#pragma once

#include "cuda/tuned/fragment.cuh"
#include "cuda/tuned/ptx.cuh"

namespace fuselab::tuned {

// Stores `value_of(i)` for each accumulator. The stores are slow, and computing the values between them is free.
template <int kRows, class ValueOf>
__device__ __forceinline__ void store(const Operands& a, const Work& work, ValueOf value_of) {
  using F = Fragment<kRows>;
  const int first_row = work.row + F::first_row(threadIdx.x), feature = work.feature + F::first_feature(threadIdx.x);
  const int rows_left = a.batch - first_row, out = a.out;
  // Calls `write` with the address of each of this thread's rows, its two values there, and its number.
  const auto for_each_row = [&](auto write) {
    float* y = a.y + first_row * a.out + feature;
#pragma unroll
    for (int i = 0; i < F::kCount; i += 4, y += 8ll * out) {
      write(y, value_of(i), value_of(i + 2), F::row_of(i));
      write(y + out, value_of(i + 1), value_of(i + 3), F::row_of(i + 1));
    }
  };
  if (out % 2 == 0 && reinterpret_cast<uintptr_t>(a.y) % 8 == 0)
    return for_each_row([rows = feature < out ? rows_left : 0](float* y, float left, float right, int row) {
      ptx::store_if(row < rows, y, make_float2(left, right));
    });

  // Single floats, 8 bytes apart, would write each sector twice. So two lanes, whose rows are two apart, exchange a
  // value: the even one stores the left feature of both rows, and the odd one the right.
  const int odd = threadIdx.x % 2, rows = feature + odd < out ? rows_left + 2 * odd : 0;
  const int64_t to_upper = odd ? 1 - 2ll * out : 0, to_lower = to_upper + 2ll * out;
  for_each_row([&](float* y, float left, float right, int row) {
    const float theirs = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
    ptx::store_if(row < rows, y + to_upper, odd ? theirs : left);
    ptx::store_if(row + 2 < rows, y + to_lower, odd ? right : theirs);
  });
}

}  // namespace fuselab::tuned
