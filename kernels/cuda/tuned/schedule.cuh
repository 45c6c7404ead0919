// The persistent tile scheduler: how the output is cut into work items, and which block takes which.
#pragma once

#include <optional>

#include "cuda/common/device.cuh"

namespace fuselab::tuned {

constexpr int kFeatures = 128;  // of a tile: its N
constexpr int kDepth = 64;      // columns of x and the weight in one step of the main loop: a tile's K
constexpr int kConsumerWarps = 8;
constexpr int kTallestSplit = 128;     // rows of the tallest tile that split-K is used for
constexpr int kShortestSwapped = 128;  // rows of the shortest tile that swapped operands are compiled for
constexpr int kMostTilesDown = 64;     // that exchange their statistics: a thread holds a quarter of them in registers

struct Work {
  int tile, k_split;  // `tile` numbers the tiles in any fixed order
  int matrix;         // of a batched product
  int row, feature;   // where the tile starts
  int first_step, steps;
};

struct Schedule {
  int tile_rows;
  int k_splits;             // ranges that split-K cuts a tile's columns into; 1 unless tiles alone would leave SMs idle
  int cluster;              // blocks that take neighbouring features of the same rows, and load x together: 1 or 2
  int down, across, steps;  // tiles down the batch, clusters across the features, steps along `in`
  int matrices;
  int blocks;
  int band;          // tiles down the batch that the rasterisation takes together
  bool swapped;      // it is for the transposed product, with the weight as x and x as the weight
  bool whole_batch;  // all tiles of the same features run at the same time, so an epilogue can see the whole batch

  __host__ __device__ int tiles() const { return matrices * down * across * cluster; }
  __host__ __device__ int work_items() const { return tiles() * k_splits; }
  bool waits() const { return whole_batch && down > 1; }  // whether blocks wait for each other

  // Rasterisation: items that run at the same time fill a band of rows, so both operands are mostly found in L2.
  __device__ Work operator[](unsigned item) const {
    const unsigned rank = item & (cluster - 1), k_split = item / cluster % k_splits, number = item / cluster / k_splits;
    const unsigned matrix = number / (down * across), place = number - matrix * down * across;
    const unsigned top = place / (band * across) * band, within = place - top * across;
    const unsigned height = min(unsigned(band), down - top), first = k_split * steps / k_splits;
    Work work;
    work.tile = number * cluster + rank, work.k_split = k_split;
    work.matrix = matrix;
    work.row = (top + within % height) * tile_rows, work.feature = (within / height * cluster + rank) * kFeatures;
    work.first_step = first, work.steps = (k_split + 1) * steps / k_splits - first;
    return work;
  }
};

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

// The schedule that a cost model expects to be fastest on the current device.
FUSELAB_EXPORT Schedule choose_schedule(const Problem& p);

// These give a schedule of their kind only if it is expected to beat the usual one.
FUSELAB_EXPORT std::optional<Schedule> choose_swapped_schedule(const Problem& p);
std::optional<Schedule> choose_whole_batch_schedule(const Problem& p);

// y^T = W x^T, without the bias.
inline Problem swap_operands(Problem p) {
  std::swap(p.batch, p.out), std::swap(p.x, p.weight), std::swap(p.x_transposed, p.weight_transposed);
  std::swap(p.stack.x_stride, p.stack.weight_stride);
  p.bias = nullptr;
  return p;
}

}  // namespace fuselab::tuned
