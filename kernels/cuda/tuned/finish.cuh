// What a consumer warp does with its sums once a tile's main loop has ended: merge, check, apply the epilogue, store.
#pragma once

#include "cuda/common/epilogues.cuh"
#include "cuda/tuned/ptx.cuh"
#include "cuda/tuned/schedule.cuh"
#include "cuda/tuned/split.cuh"

namespace fuselab::tuned {

// A thread's share of a tile: two neighbouring features, and two rows of every eight, in wgmma's order.
template <int kRows>
struct Fragment {
  static constexpr int kCount = kRows / 2;
  float value[kCount];
  float largest_weight[2];

  __device__ static constexpr int side_of(int i) { return i / 2 % 2; }
  __device__ static constexpr int row_of(int i) { return i / 4 * 8 + i % 2; }
  __device__ static int first_row(int thread) { return thread % 4 * 2; }
  __device__ static int first_feature(int thread) { return thread / 4 * 2; }
};

// Where the slices of a tile meet. The counters start at zero.
struct Meeting {
  float* sums;    // [tile, slice, value, thread]
  int* counters;  // [tile, warp]

  __host__ __device__ static constexpr int floats_each(int tile_rows) {
    return (tile_rows / 2 + 2) * 32 * kConsumerWarps;
  }
};

// Leaves this slice's sums in memory. The warp that arrives last adds up all slices, in slice order so that
// the result does not depend on who that was, and returns true.
template <int kRows>
__device__ __forceinline__ bool merge_slices(Fragment<kRows>& f, const Meeting& meeting, const Work& work, int slices) {
  constexpr int kThreads = 32 * kConsumerWarps, kCount = Fragment<kRows>::kCount;
  const auto sums_of = [&](int slice) {
    return reinterpret_cast<float2*>(meeting.sums + (work.tile * slices + slice) * Meeting::floats_each(kRows)) +
           threadIdx.x;
  };
  float2* mine = sums_of(work.slice);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) __stcg(mine + i / 2 * kThreads, make_float2(f.value[i], f.value[i + 1]));
  __stcg(mine + kCount / 2 * kThreads, make_float2(f.largest_weight[0], f.largest_weight[1]));
  __threadfence();
  __syncwarp();
  int earlier = 0;
  if (threadIdx.x % 32 == 0) earlier = atomicAdd(meeting.counters + work.tile * kConsumerWarps + threadIdx.x / 32, 1);
  if (__shfl_sync(kAllLanes, earlier, 0) != slices - 1) return false;
  __threadfence();

  f = {};
#pragma unroll(128 / kRows)
  for (int slice = 0; slice < slices; ++slice) {
    const float2* theirs = sums_of(slice);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 two = __ldcg(theirs + i / 2 * kThreads);
      f.value[i] += two.x, f.value[i + 1] += two.y;
    }
    const float2 largest = __ldcg(theirs + kCount / 2 * kThreads);
    f.largest_weight[0] = fmaxf(f.largest_weight[0], largest.x),
    f.largest_weight[1] = fmaxf(f.largest_weight[1], largest.y);
  }
  return true;
}

// One output of the Linear layer, by a whole warp, in float64: right for any range, and for Inf and NaN.
__device__ __forceinline__ float exact_output(const Operands& a, int64_t row, int64_t feature) {
  const float *x = a.x + row * a.in, *weight = a.weight + feature * a.in;
  constexpr int kInFlight = 16;
  double sum = 0;
  const int length = row < a.batch && feature < a.out ? a.in : 0;
#pragma unroll 1
  for (int start = 0; start < static_cast<int>(a.in); start += 32 * kInFlight) {
    float xs[kInFlight], weights[kInFlight];
#pragma unroll
    for (int i = 0, k = start + threadIdx.x % 32; i < kInFlight; ++i, k += 32)
      xs[i] = k < length ? x[k] : 0.f, weights[i] = k < length ? weight[k] : 0.f;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum += static_cast<double>(xs[i]) * weights[i];
  }
  return warp_sum(sum) + a.bias_of(feature);
}

// Turns sums into z = x W^T + b. An output that is not finite, or so small that the split's floor could show in it,
// is computed again. On ordinary data that is rare.
template <int kRows>
__device__ __forceinline__ void settle(Fragment<kRows>& f, const Operands& a, const RowScale* scales,
                                       const Work& work) {
  using F = Fragment<kRows>;
  constexpr int kWords = ceil_div(F::kCount, 32);
  const int first_row = work.row + F::first_row(threadIdx.x), feature = work.feature + F::first_feature(threadIdx.x);
  const float bias[2] = {a.bias_of(feature), a.bias_of(feature + 1)};
  for (float& largest : f.largest_weight)
    if (largest > 0) largest = fmaxf(largest, __int_as_float(Scale::kLeastExponent << 23));

  // Most warps are cleared as a whole, for three instructions an output.
  const RowScale* row_scales = scales + first_row;
  float most_doubt = 0, least = INFINITY, zero_if_finite = 0;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const float4 two_rows = reinterpret_cast<const float4*>(row_scales)[F::row_of(i) / 2];
    f.value[i] = fmaf(f.value[i], i % 2 ? two_rows.z : two_rows.x, bias[F::side_of(i)]);
    if (F::side_of(i) == 0) most_doubt = fmaxf(most_doubt, i % 2 ? two_rows.w : two_rows.y);
    least = fminf(least, fabsf(f.value[i]));
    zero_if_finite = fmaf(f.value[i], 0.f, zero_if_finite);
  }
  if (__all_sync(kAllLanes, least + zero_if_finite >= most_doubt * fmaxf(f.largest_weight[0], f.largest_weight[1])))
    return;

  uint32_t doubtful[kWords] = {};
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const float b = bias[F::side_of(i)], size = fabsf(f.value[i] - b) + fabsf(b);
    const float trusted = __ldca(&row_scales[F::row_of(i)].doubt) * f.largest_weight[F::side_of(i)];
    if (!(size >= trusted && size < INFINITY)) doubtful[i / 32] |= 1u << i % 32;
  }
  while (true) {
    uint32_t mine = ~0u;  // this thread's first doubtful output, as index * 32 + lane
#pragma unroll
    for (int word = kWords - 1; word >= 0; --word)
      if (doubtful[word]) mine = (word * 32 + __ffs(doubtful[word]) - 1) * 32 + threadIdx.x % 32;
    const uint32_t next = __reduce_min_sync(kAllLanes, mine);
    if (next == ~0u) return;
    const int thread = threadIdx.x / 32 * 32 + next % 32, index = next / 32;
    const int64_t its_row = work.row + F::first_row(thread) + F::row_of(index);
    const int64_t its_feature = work.feature + F::first_feature(thread) + F::side_of(index);
    const float exact = exact_output(a, its_row, its_feature);
    const int settled = next == mine ? index : -1;
#pragma unroll  // registers cannot be indexed at run time
    for (int i = 0; i < F::kCount; ++i) f.value[i] = i == settled ? exact : f.value[i];
#pragma unroll
    for (int word = 0; word < kWords; ++word) doubtful[word] &= doubtful[word] - (settled >> 5 == word);
  }
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// The tile is transposed, so a feature's rows already sit in four neighbouring lanes.
template <bool kFullTile, int kRows>
__device__ __forceinline__ void gather(const Fragment<kRows>& f, const Operands& a, const Partials& partials,
                                       const Work& work) {
  using F = Fragment<kRows>;
  const int rows = kFullTile ? kRows : a.batch - work.row, rows_left = rows - F::first_row(threadIdx.x);
  float mean[2] = {}, m2[2] = {};
#pragma unroll
  for (int i = 0; i < F::kCount; ++i)
    if (kFullTile || F::row_of(i) < rows_left) mean[F::side_of(i)] += f.value[i];
  for (float& sum : mean) sum = quad_sum(sum) / rows;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const float apart = f.value[i] - mean[F::side_of(i)];
    if (kFullTile || F::row_of(i) < rows_left) m2[F::side_of(i)] += apart * apart;
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int64_t feature = work.feature + F::first_feature(threadIdx.x) + side,
                  at = work.row / kRows * a.out + feature;
    const float total = quad_sum(m2[side]);
    if (threadIdx.x % 4 == 0 && feature < a.out) partials.mean[at] = mean[side], partials.m2[at] = total;
  }
}

template <int kRows>
__device__ __forceinline__ void store(const Fragment<kRows>& f, const Operands& a, const Work& work) {
  using F = Fragment<kRows>;
  const int first_row = work.row + F::first_row(threadIdx.x), feature = work.feature + F::first_feature(threadIdx.x);
  const int rows_left = feature < a.out ? a.batch - first_row : 0, out = a.out;
  const bool paired = out % 2 == 0 && reinterpret_cast<uintptr_t>(a.y) % 8 == 0, has_right = feature + 1 < out;
  const auto for_each_row = [&](auto write) {
    float* y = a.y + first_row * a.out + feature;
#pragma unroll
    for (int i = 0; i < F::kCount; i += 4, y += 8ll * out) {
      write(y, f.value[i], f.value[i + 2], F::row_of(i) < rows_left);
      write(y + out, f.value[i + 1], f.value[i + 3], F::row_of(i + 1) < rows_left);
    }
  };
  if (paired)
    for_each_row(
        [](float* y, float left, float right, bool inside) { ptx::store_if(inside, y, make_float2(left, right)); });
  else
    for_each_row([&](float* y, float left, float right, bool inside) {
      ptx::store_if(inside, y, left), ptx::store_if(inside && has_right, y + 1, right);
    });
}

template <int kRows, class Epilogue>
__device__ __forceinline__ void finish(Fragment<kRows>& f, const Operands& a, const RowScale* scales,
                                       const Epilogue& epilogue, const Work& work) {
  using F = Fragment<kRows>;
  const int feature = work.feature + F::first_feature(threadIdx.x);
  const auto left = epilogue.of(at_most(feature, a.out - 1)), right = epilogue.of(at_most(feature + 1, a.out - 1));
  settle(f, a, scales, work);
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) f.value[i] = F::side_of(i) ? right(f.value[i]) : left(f.value[i]);
  store(f, a, work);
  if constexpr (Epilogue::kGathers) {
    if (!epilogue.partials.mean) return;
    work.row + kRows <= a.batch ? gather<true>(f, a, epilogue.partials, work)
                                : gather<false>(f, a, epilogue.partials, work);
  }
}

}  // namespace fuselab::tuned
