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
  SecondPass(const Problem& p, const Epilogue& epilogue) : p_(p), epilogue_(epilogue) {}

  // Follows a block that one thread has computed. If that has every row of its features, their statistics are whole,
  // and the thread normalises it from its own cache.
  void after_block(const Tile& block) {
    if (block.rows < p_.batch) return;
    for (int64_t f = 0; f < block.features; f += kMergedTogether) {
      const Tile strip{0, block.rows, block.feature + f, std::min(kMergedTogether, block.features - f)};
      alignas(64) float own[kCount * kMergedTogether];
      merge(strip.feature, strip.features, {own, kMergedTogether});
      normalise(strip, {own, kMergedTogether});
    }
    is_done_ = true;  // a GEMM's blocks all have every row, or none has
  }

  // Follows the whole GEMM.
  void finish() const {
    if (is_done_) return;
    float* factors = p_.scratch<float>(kCount * p_.out);
    const auto table_from = [&](int64_t feature) { return Table{factors + feature, p_.out}; };
#pragma omp parallel for schedule(static) if (worth_threads(epilogue_.partials.groups * p_.out))
    for (int64_t first = 0; first < p_.out; first += kMergedTogether)
      merge(first, std::min(kMergedTogether, p_.out - first), table_from(first));
    for_each_tile(p_, 4, 2048, 1, [&](const Tile& tile) { normalise(tile, table_from(tile.feature)); });
  }

 private:
  using Factors = typename Epilogue::Factors;
  static constexpr int kCount = sizeof(Factors) / sizeof(float);

  // The factors of consecutive features: an array for each of the kCount, `pitch` apart.
  struct Table {
    float* values;
    int64_t pitch;
  };

  // Merges the statistics of up to kMergedTogether features, works out their factors, and updates their buffers.
  FUSELAB_INLINE void merge(int64_t first, int64_t count, Table table) const {
    const Epilogue epilogue = epilogue_;  // a copy, so that no store can be thought to change it
    float mean[kMergedTogether], m2[kMergedTogether];
    merge_features(p_, epilogue.partials, first, count, mean, m2);
    for_each_lane(0, count, [&](int64_t f) FUSELAB_LAMBDA {
      const Factors own = epilogue.factors_of(first + f)(mean[f], m2[f]);
#pragma GCC unroll 64
      for (int i = 0; i < kCount; ++i) table.values[i * table.pitch + f] = own.values[i];
    });
    for (int64_t f = 0; f < count; ++f) epilogue.tracker_of(first + f)(mean[f], m2[f]);
  }

  FUSELAB_INLINE void normalise(const Tile& tile, Table table) const {
    for (int64_t r = 0; r < tile.rows; ++r) {
      float* y = tile.line(p_, r);
      for_each_lane(0, tile.features, [&](int64_t f) FUSELAB_LAMBDA {
        Factors own;
#pragma GCC unroll 64
        for (int i = 0; i < kCount; ++i) own.values[i] = table.values[i * table.pitch + f];
        y[f] = epilogue_.normalise(y[f], own);
      });
    }
  }

  const Problem& p_;
  const Epilogue& epilogue_;
  std::atomic<bool> is_done_ = false;
};

}  // namespace fuselab
