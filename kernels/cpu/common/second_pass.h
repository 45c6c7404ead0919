// The second half of an epilogue that normalises, on the CPU. problem.h says what such an epilogue has.
#pragma once

#include <atomic>

#include "cpu/common/batchnorm.h"
#include "traced/math.h"

namespace fuselab {

// Calls `step(i)` for each i in [first, end), a vector at a time. A step is a function of its own because OpenMP would
// give each object in the loop's body an array, and GCC could then not vectorise it.
template <class Step>
FUSELAB_INLINE void for_each_lane(int64_t first, int64_t end, const Step& step) {
#pragma omp simd
  for (int64_t i = first; i < end; ++i) step(i);
}

// Normalises y, once the first half has left its values there and their statistics in the epilogue's `partials`.
// The epilogue's `Factors` are an array of `values`. They are kept as one array for each, so that a row's loop
// vectorises.
template <class Epilogue>
class SecondPass {
 public:
  SecondPass(const Problem& p, const Epilogue& epilogue)
      : p_(p), epilogue_(epilogue), factors_(p.scratch<float>(kCount * p.out)) {}

  // Follows a block that one thread has computed. If that has every row of its features, their statistics are whole,
  // and the thread normalises it from its own cache.
  void after_block(const Tile& block) {
    if (block.rows < p_.batch) return;
    merge(block.feature, block.features);
    normalise(block, epilogue_);
    is_done_ = true;  // a GEMM's blocks all have every row, or none has
  }

  // Follows the whole GEMM.
  void finish() const {
    if (is_done_) return;
#pragma omp parallel for schedule(static) if (worth_threads(epilogue_.partials.groups * p_.out))
    for (int64_t first = 0; first < p_.out; first += kMergedTogether)
      merge(first, std::min(kMergedTogether, p_.out - first));
    for_each_tile(p_, 4, 2048, 1, [&](const Tile& tile) { normalise(tile, epilogue_); });
  }

 private:
  using Factors = typename Epilogue::Factors;
  static constexpr int kCount = sizeof(Factors) / sizeof(float);

  // Merges some features' statistics, works out their factors, and updates their buffers.
  void merge(int64_t feature, int64_t features) const {
    const Epilogue epilogue = epilogue_;  // a copy, so that no store can be thought to change it
    float* const table = factors_;
    const int64_t out = p_.out, end = feature + features;
    for (int64_t first = feature; first < end; first += kMergedTogether) {
      const int64_t count = std::min(kMergedTogether, end - first);
      float mean[kMergedTogether], m2[kMergedTogether];
      merge_features(p_, epilogue.partials, first, count, mean, m2);
      for_each_lane(0, count, [&](int64_t f) FUSELAB_LAMBDA {
        const Factors own = epilogue.factors_of(first + f)(mean[f], m2[f]);
#pragma GCC unroll 64
        for (int i = 0; i < kCount; ++i) table[i * out + first + f] = own.values[i];
      });
      for (int64_t f = 0; f < count; ++f) epilogue.tracker_of(first + f)(mean[f], m2[f]);
    }
  }

  void normalise(const Tile& tile, const Epilogue epilogue) const {
    const float* const table = factors_;
    const int64_t out = p_.out;
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      float* y = p_.y + row * out;
      for_each_lane(tile.feature, tile.feature + tile.features, [&](int64_t f) FUSELAB_LAMBDA {
        Factors own;
#pragma GCC unroll 64
        for (int i = 0; i < kCount; ++i) own.values[i] = table[i * out + f];
        y[f] = epilogue.normalise(y[f], own);
      });
    }
  }

  const Problem& p_;
  const Epilogue& epilogue_;
  float* factors_;  // [kCount, out]
  std::atomic<bool> is_done_ = false;
};

}  // namespace fuselab
