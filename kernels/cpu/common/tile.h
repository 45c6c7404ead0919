// A rectangle of the output, and the loop that hands such rectangles to threads.
#pragma once

#include <algorithm>

#include "problem.h"

namespace fuselab {

struct Tile {
  int64_t row, rows, feature, features;

  template <class T>
  T* line(const ProblemOf<T>& p, int64_t r) const {
    return p.y + (row + r) * p.out + feature;
  }
};

// Waking the other threads costs microseconds, which a small job does not win back.
inline bool worth_threads(int64_t operations) { return operations >= 32768; }

// Calls `visit(tile)` for each tile. `cost` is the number of operations an output takes.
template <class Visit>
void for_each_tile(const Call& p, int64_t rows, int64_t features, int64_t cost, Visit visit) {
#pragma omp parallel for collapse(2) schedule(static) if (worth_threads(p.batch * p.out * cost))
  for (int64_t row = 0; row < p.batch; row += rows)
    for (int64_t feature = 0; feature < p.out; feature += features)
      visit(Tile{row, std::min(rows, p.batch - row), feature, std::min(features, p.out - feature)});
}

// y = step(y, feature), as a pass over the whole output.
template <class Step>
void transform(const Problem& p, Step step) {
  for_each_tile(p, 1, 8192, 1, [&](const Tile& tile) {
    float* y = tile.line(p, 0);
#pragma omp simd
    for (int64_t f = 0; f < tile.features; ++f) y[f] = step(y[f], tile.feature + f);
  });
}

}  // namespace fuselab
