// Statistics over the batch inside the GEMM: each tile's, and where possible the normalisation that follows them.
//
// If all the tiles that share some features run at the same time, they exchange their statistics through L2 and
// normalise their accumulators. y is then written once, and there is no second pass.
#pragma once

#include "cuda/common/batchnorm.cuh"
#include "cuda/tuned/store.cuh"

namespace fuselab::tuned {

// The mean and M2 of each of a thread's two features.
struct Moments {
  float mean[2], m2[2];
};

// Tiles are transposed, so a feature's rows sit in four neighbouring lanes.
__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

template <bool kFullTile, int kRows>
__device__ __forceinline__ Moments moments_of_rows(const Fragment<kRows>& f, int rows) {
  using F = Fragment<kRows>;
  const int rows_left = rows - F::first_row(threadIdx.x);
  Moments tile{};
#pragma unroll
  for (int i = 0; i < F::kCount; ++i)
    if (kFullTile || F::row_of(i) < rows_left) tile.mean[F::side_of(i)] += f.value[i];
  for (float& sum : tile.mean) sum = quad_sum(sum) / rows;
#pragma unroll
  for (int i = 0; i < F::kCount; ++i) {
    const float apart = f.value[i] - tile.mean[F::side_of(i)];
    if (kFullTile || F::row_of(i) < rows_left) tile.m2[F::side_of(i)] += apart * apart;
  }
  for (float& sum : tile.m2) sum = quad_sum(sum);
  return tile;
}

template <int kRows>
__device__ __forceinline__ Moments moments_of_tile(const Fragment<kRows>& f, const Operands& a, const Work& work) {
  const int rows = a.batch - work.row;
  return rows >= kRows ? moments_of_rows<true>(f, kRows) : moments_of_rows<false>(f, rows);
}

// Turns z into the epilogue's values, where they lie.
// It calls `finish_z` itself, so that the features' parameters load meanwhile, and returns what that does.
template <int kRows, class Epilogue, class FinishZ>
__device__ __forceinline__ bool apply_in_place(Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                               const Work& work, FinishZ finish_z) {
  const int2 features = f.features_in(work, a);
  const auto left = epilogue.of(features.x), right = epilogue.of(features.y);
  if (!finish_z()) return false;
#pragma unroll
  for (int i = 0; i < f.kCount; ++i) f.value[i] = (f.side_of(i) ? right : left)(f.value[i], f.place_in(work, a, i));
  return true;
}

// Stores the values, and leaves their statistics for a later kernel.
template <int kRows>
__device__ __forceinline__ void store_with_statistics(const Fragment<kRows>& f, const Operands& a,
                                                      const Partials& partials, const Work& work) {
  store<kRows>(a, work, [&](int i) { return f.value[i]; });
  const Moments tile = moments_of_tile(f, a, work);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int64_t feature = work.feature + f.first_feature(threadIdx.x) + side, at = work.row / kRows * a.out + feature;
    if (threadIdx.x % 4 == 0 && feature < a.out) partials.mean[at] = tile.mean[side], partials.m2[at] = tile.m2[side];
  }
}

// A slot for each tile and pair of features, which starts as zeros. Each half of it is one atomic 8-byte access, with
// a mean and the negated M2. The sign says that it has been written, so there is no counter and no fence.
struct StatisticsExchange {
  uint4* slots;  // [pairs of features / 8, tiles down the batch, 8]: what a warp reads lies together
  int down;

  static int64_t slots_for(const Schedule& s) { return s.waits() ? s.tiles() * kFeatures / 2 : 0; }

  // Publishes this tile's statistics, waits for the others', and merges them by Chan's update. Every tile adds
  // them in the same order, and so gets the same bits.
  template <int kRows>
  __device__ __forceinline__ Moments merge(const Moments& mine, int batch, int row, int feature) const {
    constexpr int kEach = kMostTilesDown / 4;
    constexpr unsigned kSign = 1u << 31;
    uint4* column = slots + int64_t{feature / 16} * down * 8 + feature / 2 % 8;
    const int first = threadIdx.x % 4;  // of the tiles that this lane reads: every fourth
    if (first == 0)
      ptx::store_relaxed(column + row / kRows * 8,
                         {__float_as_uint(mine.mean[0]), __float_as_uint(mine.m2[0]) | kSign,
                          __float_as_uint(mine.mean[1]), __float_as_uint(mine.m2[1]) | kSign});
    uint4 theirs[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) theirs[i] = first + 4 * i < down ? uint4{} : uint4{0, kSign, 0, kSign};
    unsigned written;
    do {
      written = kSign;
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        ptx::load_relaxed_if(!(theirs[i].y & theirs[i].w & kSign), theirs[i], column + (first + 4 * i) * 8);
#pragma unroll
      for (const uint4& slot : theirs) written &= slot.y & slot.w;
    } while (!__all_sync(kAllLanes, written));

    const float tiles = batch * (1.f / kRows);
    const auto weight_of = [left = tiles - first](int i) { return __saturatef(left - 4 * i); };  // 1 for a full tile
    Moments whole;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto mean_of = [&](int i) { return __uint_as_float(side ? theirs[i].z : theirs[i].x); };
      const float origin = origin_from(__shfl_sync(kAllLanes, mean_of(0), 0, 4));
      float distance = 0, within = 0, between = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) distance += weight_of(i) * (mean_of(i) - origin);
      const float mean = origin + quad_sum(distance) / tiles;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        within -= __uint_as_float(side ? theirs[i].w : theirs[i].y);
        between += weight_of(i) * (mean_of(i) - mean) * (mean_of(i) - mean);
      }
      whole.mean[side] = mean, whole.m2[side] = quad_sum(within + kRows * between);
    }
    return whole;
  }
};

// An epilogue that normalises, for a schedule that is `whole_batch`. It has kernels of its own, since one kernel for
// both ways would spill more, and be slower.
template <class Epilogue>
struct WholeBatch : Epilogue {};

template <class Epilogue>
constexpr bool kIsWholeBatch = false;
template <class Epilogue>
constexpr bool kIsWholeBatch<WholeBatch<Epilogue>> = true;

// Applies both halves of such an epilogue.
template <int kRows, class Epilogue, class FinishZ>
__device__ __forceinline__ void apply_whole_batch(Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                                  const StatisticsExchange& exchange, const Work& work,
                                                  FinishZ finish_z) {
  // The parameters load while z is finished. Beside the tallest tile they would spill, so there they load after that.
  constexpr bool kLoadsFirst = kRows < 256;
  if (!kLoadsFirst && !apply_in_place(f, a, epilogue, work, finish_z)) return;
  const int2 features = f.features_in(work, a);
  const auto left = epilogue.factors_of(features.x), right = epilogue.factors_of(features.y);
  const int tracked = threadIdx.x % 2;  // of the four lanes with the same two features, the first two track one each
  const auto track = epilogue.tracker_of(tracked ? features.y : features.x);
  if (kLoadsFirst && !apply_in_place(f, a, epilogue, work, finish_z)) return;

  const int feature = work.feature + f.first_feature(threadIdx.x);
  Moments whole = moments_of_tile(f, a, work);
  if (exchange.down > 1) whole = exchange.merge<kRows>(whole, a.batch, work.row, feature);
  const typename Epilogue::Factors factors[] = {left(whole.mean[0], whole.m2[0]), right(whole.mean[1], whole.m2[1])};
  store<kRows>(a, work, [&](int i) { return epilogue.normalise(f.value[i], factors[f.side_of(i)]); });
  if (work.row == 0 && threadIdx.x % 4 < 2 && feature + tracked < a.out)
    track(tracked ? whole.mean[1] : whole.mean[0], tracked ? whole.m2[1] : whole.m2[0]);
}

}  // namespace fuselab::tuned
