// Which outputs of a tile each consumer thread holds.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/tuned/schedule.h"

namespace fuselab::tuned {

// A thread's accumulators for a tile: two neighbouring features, and two rows of every eight, in wgmma's order.
template <int kRows>
struct Fragment {
  static constexpr int kCount = kRows / 2;
  float value[kCount];
  float largest_weight[2];

  __device__ static constexpr int side_of(int i) { return i / 2 % 2; }
  __device__ static constexpr int row_of(int i) { return i / 4 * 8 + i % 2; }
  __device__ static int first_row(int thread) { return thread % 4 * 2; }
  __device__ static int first_feature(int thread) { return thread / 4 * 2; }

  // This thread's two features in the output. One that is past the edge is the last instead.
  // The shuffle hides where they came from: parts of that would be worked out before the main loop, which would spill.
  __device__ static int2 features_in(const Work& work, const Operands& a) {
    const int first = __shfl_sync(kAllLanes, work.feature + first_feature(threadIdx.x), threadIdx.x % 32);
    const int last = a.out - 1;
    return {min(first, last), min(first + 1, last)};
  }
  __device__ static Place place_in(const Work& work, const Operands& a, int i) {
    return a.place(work.row + first_row(threadIdx.x) + row_of(i),
                   work.feature + first_feature(threadIdx.x) + side_of(i));
  }
};

}  // namespace fuselab::tuned
