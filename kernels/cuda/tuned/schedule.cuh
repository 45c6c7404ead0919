// How the output is cut into pieces of work, and which block takes which.
#pragma once

#include "cuda/common/device.cuh"

namespace fuselab::tuned {

constexpr int kFeatures = 128;  // of a tile
constexpr int kDepth = 64;      // columns of x and the weight in one step
constexpr int kConsumerWarps = 8;

struct Work {
  int tile, slice;   // `tile` numbers the tiles in any fixed order
  int row, feature;  // where the tile starts
  int first_step, steps;
};

struct Schedule {
  int tile_rows;
  int slices;   // pieces that a tile's columns are cut into, where tiles alone would leave multiprocessors idle
  int cluster;  // blocks that take neighbouring features of the same rows, and load x together: 1 or 2
  int down, across, steps;  // tiles down the batch, clusters across the features, steps along `in`
  int blocks;

  __host__ __device__ int tiles() const { return down * across * cluster; }
  __host__ __device__ int pieces() const { return tiles() * slices; }

  // Pieces that run at the same time fill a band of about 1024 rows, so both operands are mostly found in L2.
  __device__ Work operator[](unsigned piece) const {
    const unsigned rank = piece & (cluster - 1), slice = piece / cluster % slices, place = piece / cluster / slices;
    const unsigned band = 1024 / tile_rows, top = place / (band * across) * band, within = place - top * across;
    const unsigned height = min(band, down - top), first = slice * steps / slices;
    Work work;
    work.tile = place * cluster + rank, work.slice = slice;
    work.row = (top + within % height) * tile_rows, work.feature = (within / height * cluster + rank) * kFeatures;
    work.first_step = first, work.steps = (slice + 1) * steps / slices - first;
    return work;
  }
};

// The schedule that a model of the kernel expects to be fastest on the current device.
Schedule choose_schedule(const Problem& p);

}  // namespace fuselab::tuned
