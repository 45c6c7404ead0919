// The epilogue: what a consumer warp does with its accumulators once a tile's main loop has ended.
#pragma once

#include "cuda/tuned/batchnorm.cuh"
#include "cuda/tuned/fallback.cuh"
#include "cuda/tuned/gate.cuh"
#include "cuda/tuned/split_k.cuh"
#include "cuda/tuned/staged_epilogue.cuh"

namespace fuselab::tuned {

// Whatever is not short is staged, unless statistics over the batch follow: those are gathered from the accumulators.
template <class Epilogue>
constexpr bool kIsStaged = !Epilogue::kShort && !Epilogue::kStatistics;

// Statistics are gathered, and a gate's sides joined, in ways that depend on which side of the tile the batch is.
template <int kRows, class Epilogue>
constexpr bool kCanSwap =
    kRows >= kShortestSwapped && !Epilogue::kStatistics && !Epilogue::kGathersRows && Epilogue::kGate == Gate::kNone;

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
  const int2 features = f.features_in(work, a);
  const auto left = epilogue.of(features.x), right = epilogue.of(features.y);
  store<kRows>(a, work, [&](int i) { return (f.side_of(i) ? right : left)(f.value[i], f.place_in(work, a, i)); });
}

}  // namespace fuselab::tuned
