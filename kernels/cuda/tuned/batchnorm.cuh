// BatchNorm inside the GEMM: each tile's statistics, and where possible the normalisation too.
//
// If all the tiles that share some features run at the same time, they exchange their statistics through L2 and
// normalise their accumulators. y is then written once, and there is no second pass.
#pragma once

#include "cuda/common/epilogues.cuh"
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

// Stores the epilogue's values, and leaves their statistics for a later kernel.
// It calls `finish_z` itself, so that the features' parameters load meanwhile.
template <int kRows, class Epilogue, class FinishZ>
__device__ __forceinline__ void apply_with_statistics(Fragment<kRows>& f, const Operands& a, const Epilogue& epilogue,
                                                      const Work& work, FinishZ finish_z) {
  const auto left = epilogue.of(f.feature_in(work, a, 0)), right = epilogue.of(f.feature_in(work, a, 1));
  if (!finish_z()) return;
#pragma unroll
  for (int i = 0; i < f.kCount; ++i) f.value[i] = (f.side_of(i) ? right : left)(f.value[i], f.place_in(work, a, i));
  store<kRows>(a, work, [&](int i) { return f.value[i]; });

  const Partials& partials = epilogue.partials;
  if (!partials.mean) return;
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

// All of scale_batchnorm in training mode, for a schedule that is `whole_batch`. The launcher fills in `exchange`.
struct WholeBatchNorm {
  static constexpr bool kStatistics = true, kGathersRows = false;
  BatchNorm norm;
  StatisticsExchange exchange;
};

template <int kRows, class FinishZ>
__device__ __forceinline__ void apply_whole_batch(Fragment<kRows>& f, const Operands& a, const WholeBatchNorm& epilogue,
                                                  const Work& work, FinishZ finish_z) {
  const BatchNorm& norm = epilogue.norm;
  const int64_t features[] = {f.feature_in(work, a, 0), f.feature_in(work, a, 1)};
  const FeatureNorm mine[] = {{norm, features[0]}, {norm, features[1]}};
  const float scales[] = {norm.scale[features[0]], norm.scale[features[1]]};
  if (!finish_z()) return;
#pragma unroll
  for (int i = 0; i < f.kCount; ++i) f.value[i] = __fmul_rn(f.value[i], scales[f.side_of(i)]);  // never part of an FMA

  const int feature = work.feature + f.first_feature(threadIdx.x), batch = a.batch;
  Moments whole = moments_of_tile(f, a, work);
  if (epilogue.exchange.down > 1) whole = epilogue.exchange.merge<kRows>(whole, batch, work.row, feature);
  const Affine affines[] = {mine[0].affine(norm, whole.mean[0], whole.m2[0] / batch),
                            mine[1].affine(norm, whole.mean[1], whole.m2[1] / batch)};
  store<kRows>(a, work, [&](int i) { return affines[f.side_of(i)](f.value[i]); });
#pragma unroll
  for (int side = 0; side < 2; ++side)
    if (work.row == 0 && threadIdx.x % 4 == 0 && feature + side < a.out)
      mine[side].track(norm, feature + side, whole.mean[side], whole.m2[side], batch);
}

// Launches it, or returns false if the driver refuses, which changes neither y nor the buffers.
// It has a file of its own, so that it compiles beside the other form.
bool launch_whole_batch(const Problem& p, const Schedule& schedule);

}  // namespace fuselab::tuned
