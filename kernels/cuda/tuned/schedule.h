// The persistent tile scheduler: how the output is cut into work items, and which block takes which.
// It is plain C++, so that a test can walk a schedule on a CPU.
#pragma once

#include <algorithm>

#include "problem.h"

namespace fuselab::tuned {

#ifndef __CUDACC__
using std::min;  // CUDA has its own
#endif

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

  FUSELAB_HOST_AND_DEVICE int tiles() const { return matrices * down * across * cluster; }
  FUSELAB_HOST_AND_DEVICE int work_items() const { return tiles() * k_splits; }
  bool waits() const { return whole_batch && down > 1; }  // whether blocks wait for each other

  // Rasterisation: items that run at the same time fill a band of rows, so both operands are mostly found in L2.
  FUSELAB_HOST_AND_DEVICE Work operator[](unsigned item) const {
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

}  // namespace fuselab::tuned
