// The register tile of panel.h, in a size for each edge of the output.
#pragma once

#include <array>
#include <utility>

#include "cpu/common/panel.h"

namespace fuselab {

// Some rows of x, from some column on.
struct Strip {
  const float* first;
  int64_t row_pitch, column_pitch;
};

// Where a tile's sums go: into y, or into a gate's buffer.
struct Destination {
  float* first;
  int64_t pitch;

  Destination from(int64_t row, int64_t feature) const { return {first + row * pitch + feature, pitch}; }
};

// Writes the product of a strip and a panel into a tile's destination, or adds it. The tile is kColumns vectors wide.
template <int kRows, int kColumns>
void microkernel(Destination to, const Tile& tile, const Strip& strip, const float* panel, int64_t depth, bool adds) {
  const float* x[kRows];
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = std::min<int64_t>(r, tile.rows - 1);
    x[r] = strip.first + row * strip.row_pitch;
    for (int v = 0; v < kColumns; ++v) __builtin_prefetch(to.from(row, v * kLanes).first, 1);
  }
  Vector sums[kRows][kColumns] = {};
  const int64_t pitch = strip.column_pitch;
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, panel += kPanelWidth)
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < kColumns; ++v) sums[r][v] += x[r][k * pitch] * vector_at(panel + v * kLanes);

  const int64_t in_last = tile.features - (kColumns - 1) * kLanes;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (r >= tile.rows) break;
    float* y = to.from(r, 0).first;
#pragma GCC unroll 4
    for (int v = 0; v < kColumns; ++v, y += kLanes) {
      if (v < kColumns - 1 || in_last == kLanes) {
        vector_at(y) = adds ? vector_at(y) + sums[r][v] : sums[r][v];
      } else {
        float ragged[kLanes];
        vector_at(ragged) = sums[r][v];
#pragma omp simd
        for (int f = 0; f < kLanes; ++f)
          if (f < static_cast<int>(in_last)) y[f] = adds ? y[f] + ragged[f] : ragged[f];
      }
    }
  }
}

template <int... kIndex>
constexpr auto microkernels(std::integer_sequence<int, kIndex...>) {
  return std::array{microkernel<kIndex / kVectors * 2 + 2, kIndex % kVectors + 1>...};
}

// The smallest that covers the tile, among those of 2, 4 and 6 rows.
inline auto microkernel_for(const Tile& tile) {
  static constexpr auto all = microkernels(std::make_integer_sequence<int, kRegisterRows / 2 * kVectors>());
  return all[(tile.rows - 1) / 2 * kVectors + (tile.features - 1) / kLanes];
}

}  // namespace fuselab
