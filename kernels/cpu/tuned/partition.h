// How the tuned CPU GEMM divides its output among threads. nn/rule.h reads it too, so it needs no vector types.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fuselab {

// The rectangle of the output that one thread computes. Those at the edges may be smaller.
struct Share {
  static constexpr int64_t kRowStep = 48, kFeatureStep = 16;
  static constexpr int64_t kPackingRows = 32;      // packing the weight takes as long as computing this many rows
  static constexpr int64_t kReadingFeatures = 40;  // reading x takes as long as computing this many features

  int64_t rows, features;

  constexpr int64_t cost() const { return (rows + kPackingRows) * (features + kReadingFeatures); }
};

// Of all grids of threads, the one whose largest share costs least. On a tie it divides the features.
constexpr Share share_of_each(int64_t batch, int64_t out, int64_t threads) {
  const auto part = [](int64_t size, int64_t parts, int64_t step) {
    return (size + parts * step - 1) / (parts * step) * step;
  };
  const auto share = [&](int64_t down) {  // a ragged last vector costs as much as a whole one
    return Share{std::min(batch, part(batch, down, Share::kRowStep)), part(out, threads / down, Share::kFeatureStep)};
  };
  Share best = share(1);
  for (int64_t down = 2; down <= threads; ++down)
    if (share(down).cost() < best.cost()) best = share(down);
  return best;
}

}  // namespace fuselab
