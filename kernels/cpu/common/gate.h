// Computes the sums behind a tile of a gate's output into a small buffer, so that the wide z is never stored.
#pragma once

#include "cpu/common/tile.h"

namespace fuselab {

// Where the two sides of a tile of y lie: in z itself, or in such a buffer.
template <class T>
struct Sides {
  const T* first;        // side a of the tile's first output
  int64_t pitch, apart;  // from a row to the next, and from side a to side b
};

// The columns of z behind a tile of y. Interleaved sides are one run of columns, and halves are two.
// In a buffer each run is a dense matrix, and the second follows the first.
struct Runs {
  int count;
  Tile columns[2];

  Runs(Gate gate, const Tile& tile, int64_t out) : count(gate == Gate::kHalves ? 2 : 1), columns{tile, tile} {
    for (int run = 0; run < count; ++run) {
      columns[run].feature = column_of(gate, tile.feature, run, out);
      columns[run].features = 2 * tile.features / count;
    }
  }

  int64_t values_each() const { return columns[0].rows * columns[0].features; }

  // The sides of the tile's outputs from its row `row` on, once `buffer` has their sums.
  Sides<float> sides_in(const float* buffer, int64_t row = 0) const {
    const int64_t pitch = columns[0].features;
    return {buffer + row * pitch, pitch, count == 2 ? values_each() : 1};
  }
};

constexpr int64_t kGateTileRows = 64, kGateTileFeatures = 32;

// Calls `epilogue(tile, sides)` for each tile of y. `product` writes x W^T into a tile of any row-major Problem.
template <class Product, class Epilogue>
void gate_tile_by_tile(const Problem& p, Gate gate, Product product, const Epilogue& epilogue) {
  for_each_tile(p, kGateTileRows, kGateTileFeatures, 2 * p.in, [&](const Tile& tile) {
    alignas(64) float buffer[2 * kGateTileRows * kGateTileFeatures];
    const Runs runs(gate, tile, p.out);
    for (int run = 0; run < runs.count; ++run) {
      const Tile& columns = runs.columns[run];
      Problem part{{columns.rows, p.in, columns.features}};
      part.x = p.x + columns.row * p.in;
      part.weight = p.weight + columns.feature * p.in;
      part.y = buffer + run * runs.values_each();
      product(part, Tile{0, columns.rows, 0, columns.features});
    }
    epilogue(tile, runs.sides_in(buffer));
  });
}

}  // namespace fuselab
