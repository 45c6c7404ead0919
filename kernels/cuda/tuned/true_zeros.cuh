// Test 3 of fallback.cuh: clears the suspect outputs that no small value takes part in, as with sparse data.
#pragma once

#include "cuda/tuned/fp64.cuh"
#include "cuda/tuned/fragment.cuh"
#include "cuda/tuned/split.cuh"

namespace fuselab::tuned {

struct Fallback {
  Matrix x, weight;
  RowScales scales;
  // Cleared before the launch, and filled by the first warp that needs a feature's. Null with split-K.
  SmallList* small_in_feature;

  __device__ float bias_of(const Operands& a, int feature) const { return a.bias_of(weight.stored(feature)); }
};

// The part of each output that one work item computes. With split-K that is a partial sum, and the first has the bias.
struct Share {
  int row, feature;  // where the tile starts
  Columns columns;

  __device__ float bias_of(const Operands& a, const Fallback& fallback, int feature) const {
    return columns.first ? 0.f : fallback.bias_of(a, feature);
  }
};

// A bit for each of a thread's accumulators. A word covers 64 rows, or the whole of a shorter tile.
template <int kRows>
struct Mask {
  static constexpr int kBits = at_most(32, kRows / 2), kWords = kRows / 2 / kBits;
  static constexpr uint32_t kLeft = 0x33333333;  // the bits of the thread's first feature
  uint32_t word[kWords] = {};

  template <class Wanted>
  __device__ static uint32_t sides(Wanted wanted) {
    return (wanted(0) ? kLeft : 0) | (wanted(1) ? ~kLeft : 0);
  }
  // The bits of a word's first `rows` rows, counted from the thread's first.
  __device__ static uint32_t first(int rows) {
    const int whole = max(0, min(64, rows + 6)) / 8 * 4;
    return __funnelshift_lc(~0u, rows > 0 && rows % 8 == 1 ? 5u : 0u, whole);
  }
  __device__ int count() const {
    int sum = 0;
#pragma unroll
    for (const uint32_t one : word) sum += __popc(one);
    return sum;
  }
  __device__ uint32_t any() const {
    uint32_t bits = 0;
#pragma unroll
    for (const uint32_t one : word) bits |= one;
    return bits;
  }
};

// A whole warp reads one feature, whose largest magnitude the main loop has found.
template <bool kAligned>
__device__ __forceinline__ SmallList scan_feature(const Matrix& weight, Columns columns, int feature, float largest) {
  constexpr int kInFlight = kAligned ? 16 : 8;
  // Under the second limit a product is subnormal in the accumulators.
  const float limit = fmaxf(kFullPrecision * Scale(largest).down, 0x1p-120f), *row = weight.row(feature);
  SmallValues small;
  bool has_nan = false;
#pragma unroll 1
  for (int start = columns.first + threadIdx.x % 32 * 4; start < columns.end; start += 128 * kInFlight) {
    Quad quads[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) quads[i] = weight.quad<kAligned>(row, start + 128 * i, columns.end);
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) {
      const float value = quads[i / 4].v[i % 4];
      small.note(value != 0 && fabsf(value) < limit, start + i / 4 * 128 + i % 4), has_nan |= isnan(value);
    }
  }
  if (__any_sync(kAllLanes, has_nan)) return SmallList::all(SmallList::kHasNan);
  return small.join();
}

__device__ inline SmallList read_list(const Fallback& fallback, int feature) {
  if (!fallback.small_in_feature) return {};
  const int4 entries = __ldcv(reinterpret_cast<const int4*>(fallback.small_in_feature + feature));
  return {entries.x, entries.y, entries.z, entries.w};
}

// The lists of this thread's two features, where they are `wanted`. Tiles of the same features run at the same time.
// They start at different ones and read each other's results, so that the weight is scanned about once in all.
__device__ __forceinline__ void list_features(SmallList (&lists)[2], const bool (&wanted)[2], const float (&largest)[2],
                                              const Fallback& fallback, Columns columns, int feature,
                                              unsigned tile_row) {
  uint32_t missing = 0;  // a bit for each of the warp's 16 features
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    lists[side] = wanted[side] ? read_list(fallback, feature + side) : SmallList::all(SmallList::kNone);
    missing |= uint32_t{!lists[side].finished()} << (feature + side) % 16;
  }
  missing = __reduce_or_sync(kAllLanes, missing);
#pragma unroll 1
  for (int turn = 0; turn < 16; ++turn) {
    const int index = (turn + (__brev(tile_row) >> 28)) % 16, next = feature / 16 * 16 + index;
    if (!(missing >> index & 1)) continue;
    SmallList list = read_list(fallback, next);
    if (!__all_sync(kAllLanes, list.finished())) {
      const float its_largest = __shfl_sync(kAllLanes, index % 2 ? largest[1] : largest[0], index / 2 * 4);
      list = fallback.weight.aligned ? scan_feature<true>(fallback.weight, columns, next, its_largest)
                                     : scan_feature<false>(fallback.weight, columns, next, its_largest);
      if (threadIdx.x % 32 == 0 && fallback.small_in_feature)
        __stcg(reinterpret_cast<int4*>(fallback.small_in_feature + next), reinterpret_cast<const int4&>(list));
    }
#pragma unroll
    for (int side = 0; side < 2; ++side)
      if (next == feature + side) lists[side] = list;
  }
}

// Of one word of outputs, those in which a small value meets a nonzero one. `column_of(bit, slot)` reads a list, and
// `partner(bit, column)` the other operand. Their loads are unconditional, so that a word's are all in flight at once.
template <int kBits, class Column, class Partner>
__device__ __forceinline__ uint32_t affected(uint32_t outputs, Column column_of, Partner partner) {
  uint32_t found = 0;
#pragma unroll 1
  for (int slot = 0; slot < SmallList::kSlots && outputs; ++slot) {
    int columns[kBits];
    uint32_t hit = 0, listed = 0;
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) {
      columns[bit] = column_of(bit, slot);
      hit |= uint32_t{columns[bit] == SmallList::kTooMany} << bit, listed |= uint32_t{columns[bit] > 0} << bit;
    }
    hit &= outputs, listed &= outputs;
    if (listed) {
#pragma unroll
      for (int bit = 0; bit < kBits; ++bit)
        hit |= (uint32_t{partner(bit, listed >> bit & 1 ? columns[bit] - 1 : 0) != 0} << bit) & listed;
    }
    found |= hit, outputs = listed & ~hit;
  }
  return found;
}

// Test 3. `finite` has the sides of this thread on which every output is finite. On another side it clears only NaNs.
template <int kRows>
__device__ __forceinline__ void clear_unaffected(Mask<kRows>& redo, uint32_t finite, const float (&largest)[2],
                                                 const Operands& a, const Fallback& fallback, const Share& share) {
  using F = Fragment<kRows>;
  using M = Mask<kRows>;
  const int first_row = share.row + F::first_row(threadIdx.x), feature = share.feature + F::first_feature(threadIdx.x);
  const Matrix &x = fallback.x, &weight = fallback.weight;
  M in_rows, infinite, open;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    if (F::side_of(i)) continue;
    const float bound = __ldca(fallback.scales.error_bound + first_row + F::row_of(i));
    if (bound < 0) in_rows.word[i / 32] |= 5u << i % 32;  // both sides
    if (isinf(bound)) infinite.word[i / 32] |= 5u << i % 32;
    if (isnan(bound)) redo.word[i / 32] &= ~(5u << i % 32);
  }
#pragma unroll 1
  for (int w = 0; w < M::kWords; ++w) {
    const SmallList* lists = fallback.scales.small + first_row + 64 * w;
    in_rows.word[w] = affected<M::kBits>(
        in_rows.word[w] & redo.word[w] & finite,
        [&](int bit, int slot) { return __ldca(&lists[F::row_of(bit)].column[slot]); },
        [&](int bit, int column) { return weight.at(weight.row(feature + F::side_of(bit)), column); });
    in_rows.word[w] |= infinite.word[w];  // such a row needs float64 whatever the weight has
    open.word[w] = redo.word[w] & ~in_rows.word[w];
  }

  SmallList lists[2];
  const bool wanted[] = {(open.any() & M::kLeft) != 0, (open.any() & ~M::kLeft) != 0};
  list_features(lists, wanted, largest, fallback, share.columns, feature, share.row / kRows);
  const uint32_t nans = M::sides([&](int side) {
    return lists[side].column[0] == SmallList::kHasNan || isnan(fallback.bias_of(a, feature + side));
  });
  const uint32_t listed = M::sides([&](int side) { return lists[side].column[0] != SmallList::kNone; });
  const auto column_of = [&](int bit, int slot) {
    const int (&column)[4] = lists[F::side_of(bit)].column;
    return slot == 0 ? column[0] : slot == 1 ? column[1] : slot == 2 ? column[2] : column[3];
  };
#pragma unroll 1
  for (int w = 0; w < M::kWords; ++w) {
    const auto partner = [&](int bit, int column) { return x.at(x.row(first_row + 64 * w + F::row_of(bit)), column); };
    const uint32_t in_features = affected<M::kBits>(open.word[w] & finite & listed, column_of, partner);
    redo.word[w] &= (in_rows.word[w] | in_features | ~finite) & ~nans;
  }
}

}  // namespace fuselab::tuned
