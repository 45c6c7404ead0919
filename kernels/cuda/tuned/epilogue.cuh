// The epilogue: what a consumer warp does with its accumulators once a tile's main loop has ended.
#pragma once

#include <type_traits>

#include "cuda/tuned/batchnorm.cuh"
#include "cuda/tuned/fallback.cuh"
#include "cuda/tuned/split_k.cuh"
#include "cuda/tuned/staged_epilogue.cuh"

namespace fuselab::tuned {

// BatchNorm's statistics are gathered from the accumulators, and a hand-written epilogue is short.
template <class Epilogue>
constexpr bool kIsStaged = std::is_base_of_v<Generated, Epilogue> && !Epilogue::kStatistics;

// Statistics are gathered in ways that depend on which side of the tile the batch is.
template <int kRows, class Epilogue>
constexpr bool kCanSwap = kRows >= kShortestSwapped && !Epilogue::kStatistics && !Epilogue::kGathersRows;

// Turns the accumulators into z = x W^T + b. With split-K only the warp that gets the whole sums returns true.
template <int kRows>
__device__ __forceinline__ bool finish_z(Fragment<kRows>& f, const Operands& a, const Fallback& fallback,
                                         const SplitKWorkspace& workspace, const Work& work) {
  if constexpr (kRows > kTallestSplit) {
    rescale_and_check(f, a, fallback, {work.row, work.feature, {0, int(a.in)}});
    return true;
  } else {
    const Columns columns{work.first_step * kDepth, int(at_most((work.first_step + work.steps) * kDepth, a.in))};
    rescale_and_check(f, a, fallback, {work.row, work.feature, columns});
    return workspace.k_splits == 1 || reduce_split_k(f, workspace, work);
  }
}

template <int kRows, class Epilogue>
__device__ __forceinline__ void apply_in_registers(const Fragment<kRows>& f, const Operands& a,
                                                   const Epilogue& epilogue, const Work& work) {
  store<kRows>(a, work, [&](int i) {
    return epilogue.of(f.feature_in(work, a, f.side_of(i)))(f.value[i], f.place_in(work, a, i));
  });
}

}  // namespace fuselab::tuned
