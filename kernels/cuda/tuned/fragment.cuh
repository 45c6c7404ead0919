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

  // One of this thread's features in the output, or the last if it is past the edge.
  __device__ static int64_t feature_in(const Work& work, const Operands& a, int side) {
    return at_most(work.feature + first_feature(threadIdx.x) + side, a.out - 1);
  }
  __device__ static Place place_in(const Work& work, const Operands& a, int i) {
    return a.place(work.row + first_row(threadIdx.x) + row_of(i),
                   work.feature + first_feature(threadIdx.x) + side_of(i));
  }
};

}  // namespace fuselab::tuned
