// The base of every generated epilogue, for CUDA and for the CPU: its tensors, and the statistics that it gathers.
//
// The generated struct adds `of(feature)`, which returns the function from z and its Place to the value for y.
// A gate's function takes its two sides in place of z. Either computes in floats, whatever type the arrays have.
// The Problem's `operands` are what that reads. Its `results` are first the further matrices that it saves, and then
// one array for each statistic, in the order of the enum. One that normalises has only its buffers there.
#pragma once

#include <algorithm>
#include <type_traits>

#include "problem.h"
#include "traced/math.h"

namespace fuselab {

// A row's statistics are partial: [batch, chunks], with one value for each chunk of features. Whoever merges them
// reads a fraction of what y holds.
enum Statistic {
  kNothing = 0,
  kSum = 1,
  kM2 = 2,  // the sum of squared deviations from the chunk's mean
  kMax = 4,
  kMin = 8,
  kExponentials = 16,  // the sum of exp(y - the chunk's maximum)
  kBatchMoments = 32,  // not a row's: two arrays, with each feature's mean and M2 over the whole batch
};

template <int kSet>
constexpr int kBits = __builtin_popcount(kSet);

struct Rectangle {
  int64_t row, rows, feature, features;
};

template <class T>
FUSELAB_INLINE T read_only(const T* from) {
#ifdef __CUDACC__
  return __ldg(from);  // so that loads need not wait for the stores between them
#else
  return *from;
#endif
}

// How a value of a further matrix is read and written, given its row. A kernel that moves several values at once has a
// type of place of its own, with its own three functions.
template <class T>
FUSELAB_INLINE T load_from(const T* row, Place, int64_t feature) {
  return read_only(row + feature);
}

template <class T>
FUSELAB_INLINE void store_in(T* row, int /*result*/, Place at, int64_t feature, T value) {
  if (at.inside) row[feature] = value;
}

template <Gate kGate, class T>
FUSELAB_INLINE void store_sides_in(T* row, int /*result*/, Place at, int64_t feature, int64_t out, T a, T b) {
  if (!at.inside) return;
  row[column_of(kGate, feature, 0, out)] = a;
  row[column_of(kGate, feature, 1, out)] = b;
}

template <int kOperands, int kSaved, int kWanted = kNothing, int kChunkFeatures = kWidestChunk>
struct Traced : EpilogueDefaults {
  static constexpr int kChunk = kChunkFeatures;
  static constexpr bool kStatistics = kWanted == kBatchMoments, kGathersRows = kWanted && !kStatistics;
  static constexpr int kResults = kSaved + (kStatistics ? 2 : kBits<kWanted>);
  template <class T>
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

  void *operands[kOperands + 1], *results[kResults + 1];
  int64_t batch, out;
  Partials partials{};  // for kBatchMoments

  explicit Traced(const Call& p) : batch(p.batch), out(p.out) {
    for (int i = 0; i < kOperands; ++i) operands[i] = p.operands[i];
    for (int i = 0; i < kResults; ++i) results[i] = p.results[i];
  }

  bool has_aligned_tensors() const {
    const auto is_aligned = [](const void* tensor) { return reinterpret_cast<uintptr_t>(tensor) % 16 == 0; };
    return std::all_of(operands, operands + kOperands, is_aligned) &&
           std::all_of(results, results + kResults, is_aligned);
  }

  Partials whole_batch() const {
    return {static_cast<float*>(results[kSaved]), static_cast<float*>(results[kResults - 1]), batch, 1};
  }

  template <class T>
  FUSELAB_INLINE T load(int operand, int64_t index) const {
    return read_only(static_cast<const Stored<T>*>(operands[operand]) + index);
  }

  // Loads a value of an operand that is a matrix.
  template <class T, class At>
  FUSELAB_INLINE T load(int operand, At at, int64_t feature) const {
    return load_from(static_cast<const Stored<T>*>(operands[operand]) + at.row * out, at, feature);
  }

  template <class T, class At>
  FUSELAB_INLINE void save(int result, At at, int64_t feature, T value) const {
    store_in(static_cast<Stored<T>*>(results[result]) + at.row * out, result, at, feature, Stored<T>(value));
  }

  // Stores a gate's sides where they lie in z, which is then one of the results.
  template <Gate kSidesOf, class T, class At>
  FUSELAB_INLINE void save_sides(int result, At at, int64_t feature, T a, T b) const {
    store_sides_in<kSidesOf>(static_cast<T*>(results[result]) + at.row * 2 * out, result, at, feature, out, a, b);
  }

  // Gathers the statistics of a tile of y that has just been stored, and so is in cache. A GPU's `threads` share it.
  template <class T>
  FUSELAB_INLINE void gather(const T* y, Rectangle tile, int thread, int threads) const {
    const int rows = batch - tile.row < tile.rows ? batch - tile.row : tile.rows;
    const int features = out - tile.feature < tile.features ? out - tile.feature : tile.features;
    const int chunks = features > 0 ? (features + kChunk - 1) / kChunk : 0;
    for (int i = thread; i < rows * chunks; i += threads) {
      const int left = features - i % chunks * kChunk;
      const int64_t row = tile.row + i / chunks, chunk = tile.feature / kChunk + i % chunks;
      const T* values = y + row * out + chunk * kChunk;
      left >= kChunk ? gather_chunk(values, row, chunk) : gather_chunk(values, row, chunk, left);
    }
  }

  // `y` has the chunk's values. With the whole `count` this is straight-line code, which a CPU can vectorise across
  // neighbouring chunks.
  template <class T>
  FUSELAB_INLINE void gather_chunk(const T* y, int64_t row, int64_t chunk, int count = kChunk) const {
    const auto value = [=](int i) FUSELAB_LAMBDA { return float(y[i]); };
    const auto plus = [](float a, float b) FUSELAB_LAMBDA { return a + b; };
    const float sum = reduce(count, value, plus), mean = sum / count;
    const float m2 = reduce(count, [=](int i) FUSELAB_LAMBDA { return (value(i) - mean) * (value(i) - mean); }, plus);
    const float most = reduce(count, value, [](float a, float b) FUSELAB_LAMBDA { return math::maximum(a, b); });
    const float least = reduce(count, value, [](float a, float b) FUSELAB_LAMBDA { return math::minimum(a, b); });
    const float shift = fabsf(most) == INFINITY ? 0.f : most;  // or a chunk that is all -inf would give NaN
    const float exponentials = reduce(count, [=](int i) FUSELAB_LAMBDA { return expf(value(i) - shift); }, plus);

    // The compiler drops whichever of those is not kept.
    const int64_t index = row * ((out + kChunk - 1) / kChunk) + chunk;
    keep<kSum>(index, sum), keep<kM2>(index, m2), keep<kMax>(index, most), keep<kMin>(index, least);
    keep<kExponentials>(index, exponentials);
  }

 private:
  template <Statistic kOne>
  FUSELAB_INLINE void keep(int64_t index, float value) const {
    if constexpr (kWanted & kOne) static_cast<float*>(results[kSaved + kBits<kWanted&(kOne - 1)>])[index] = value;
  }

  // Combines term(i) in pairs, for those i in [kFirst, kFirst + kCount) that are under `count`.
  template <int kFirst = 0, int kCount = kChunk, class Term, class Combine>
  FUSELAB_INLINE static float reduce(int count, Term term, Combine combine) {
    if constexpr (constexpr int kHalf = kCount / 2; kHalf == 0) {
      return term(kFirst);
    } else {
      const float first = reduce<kFirst, kHalf>(count, term, combine);
      return kFirst + kHalf < count ? combine(first, reduce<kFirst + kHalf, kHalf>(count, term, combine)) : first;
    }
  }
};

// The base of one that normalises; see problem.h. Its `kBuffers` results are read and then written in place.
template <int kOperands, int kBuffers, int kFactors>
struct TracedNormaliser : Traced<kOperands, kBuffers> {
  static constexpr bool kStatistics = true, kNormalises = true;
  struct Factors {
    float values[kFactors];
  };
  float rows, unbiasing;  // the second makes a variance over the batch unbiased

  explicit TracedNormaliser(const Call& p)
      : Traced<kOperands, kBuffers>(p), rows(p.batch), unbiasing(p.batch / (p.batch - 1.0)) {}

  FUSELAB_INLINE float& buffer(int result, int64_t feature) const {
    return static_cast<float*>(this->results[result])[feature];
  }

  // Adds one to a counter of batches, in the call for the first feature.
  FUSELAB_INLINE void count(int result, int64_t feature) const {
    if (feature != 0) return;
    auto* counter = static_cast<unsigned long long*>(this->results[result]);
#ifdef __CUDACC__
    atomicAdd(counter, 1);  // need not wait for a load
#else
    ++*counter;
#endif
  }
};

}  // namespace fuselab
