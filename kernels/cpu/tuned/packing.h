// Packs a block of the weight into panels, as panel.h does, but a whole vector at a time and from either layout.
#pragma once

#include "cpu/tuned/shuffles.h"

namespace fuselab {

inline void prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(float)) __builtin_prefetch(from + i);
}

// Copies `count` neighbouring values of each of `depth` lines, `pitch` apart, into lines of kWidth. Zeros fill the
// rest. For an operand that is stored transposed, this is all the packing that it needs.
template <int kWidth>
void copy_lines(const float* from, int64_t pitch, int64_t count, int64_t depth, float* __restrict to) {
  for (int64_t k = 0; k < depth; ++k, from += pitch, to += kWidth)
    if (count >= kWidth)
      for (int i = 0; i < kWidth; i += kLanes) vector_at(to + i) = vector_at(from + i);
    else
      std::fill(std::copy_n(from, count, to), to + kWidth, 0.f);
}

// Fills one vector of each of a panel's lines. Features past the edge repeat the last one, and are never stored.
inline void pack_vector(const Problem& p, int64_t feature, int64_t column, int64_t depth, float* __restrict lines) {
  const float* rows[kLanes];
  for (int f = 0; f < kLanes; ++f) rows[f] = p.weight + std::min(feature + f, p.out - 1) * p.in + column;
  if (depth < kLanes) {
    for (int64_t k = 0; k < depth; ++k)
      for (int f = 0; f < kLanes; ++f) lines[k * kPanelWidth + f] = rows[f][k];
    return;
  }
  // A weight that is too large for the cache has its rows fetched two vectors ahead, one for each square.
  const bool fetches = p.in * p.out > 1 << 17;
  int64_t ahead = feature + 2 * kLanes;
  for (int64_t next = 0; next < depth; next += kLanes) {
    const int64_t k = std::min(next, depth - kLanes);  // the last square may overlap the one before
    Vector square[kLanes];
#pragma GCC unroll 16
    for (int f = 0; f < kLanes; ++f) square[f] = vector_at(rows[f] + k);
    if (fetches && ahead < std::min(p.out, feature + 3 * kLanes)) prefetch(p.weight + ahead++ * p.in + column, depth);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) vector_at(lines + (k + i) * kPanelWidth) = square[i];
  }
}

inline void pack_block(const Problem& p, const Tile& block, int64_t column, int64_t depth, float* panels) {
  for (int64_t first = 0; first < block.features; first += kPanelWidth, panels += kPanelWidth * depth) {
    const int64_t feature = block.feature + first, count = std::min<int64_t>(kPanelWidth, block.features - first);
    if (p.weight_transposed)
      copy_lines<kPanelWidth>(p.weight + column * p.out + feature, p.out, count, depth, panels);
    else
      for (int64_t f = 0; f < count; f += kLanes) pack_vector(p, feature + f, column, depth, panels + f);
  }
}

}  // namespace fuselab
