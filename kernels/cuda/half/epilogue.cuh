// An epilogue warp's work in half types: it takes a strip of z from shared memory, and stores that part of y.
//
// It holds no accumulators, so its loop is short however long the function is, and its lanes lie along a row of y.
#pragma once

#include <utility>

#include "cuda/common/pass.cuh"
#include "cuda/common/vector_place.cuh"
#include "cuda/half/layout.cuh"

namespace fuselab::halves {

template <class T, class Epilogue>
struct StripEpilogue {
  static constexpr Gate kGate = Epilogue::kGate;
  static constexpr int kWidth = kFeatures / sides_of(kGate);  // features of y in a strip
  static constexpr bool kGathers = Epilogue::kGathersRows || Epilogue::kStatistics;
  using Row = T[Strip::kPitch];

  const OperandsOf<T>& a;
  const Epilogue& epilogue;
  const Strips& strips;
  Row* strip;  // holds z. Where statistics are gathered, y then takes its place
  int first_row, first_feature;
  const int lane = threadIdx.x % 32;
  const int rows = at_most(Strip::kRows, a.batch - first_row), features = at_most(kWidth, a.out - first_feature);

  // Calls the function on one feature of a row of z, in which the sides of a gate of halves are `apart`.
  template <class Apply, class At>
  __device__ __forceinline__ static float on(const Apply& apply, const T* z, int column, int apart, At at) {
    if constexpr (kGate == Gate::kNone)
      return apply(z[column], at);
    else
      return apply(z[column_of(kGate, column, 0, apart)], z[column_of(kGate, column, 1, apart)], at);
  }

  __device__ Place place_of(int row, int column) const {
    return {first_row + min(row, rows - 1), row < rows && column < features};
  }

  // For rows of any alignment. A lane takes one feature at a time.
  __device__ __forceinline__ void store_singly() const {
    strips.wait_full();
#pragma unroll 1
    for (int column = lane; column < features; column += 32) {
      const auto apply = epilogue.of(first_feature + column);
#pragma unroll 4
      for (int row = 0; row < Strip::kRows; ++row) {
        const Place at = place_of(row, column);
        const T y = on(apply, strip[row], column, kWidth, at);
        if (at.inside) a.y[at.row * a.out + first_feature + column] = y;
        if constexpr (kGathers) strip[row][column] = y;
      }
    }
  }

  // Reads z for the vector of features at that column. Only a gate has a use for the second vector.
  __device__ __forceinline__ void read_sides(T (&z)[2 * kVector], int row, int column) const {
    const T* first = strip[row] + column_of(kGate, column, 0, kWidth);
    const T* second = first + (kGate == Gate::kHalves ? kWidth : kVector);
    const uint4 vectors[] = {*reinterpret_cast<const uint4*>(first), *reinterpret_cast<const uint4*>(second)};
    memcpy(z, vectors, sizeof(z));
  }

  // For rows on 16-byte boundaries. A lane takes one vector of features, in every second or fourth row.
  template <int... kEach>
  __device__ __forceinline__ void store_in_vectors(std::integer_sequence<int, kEach...>) const {
    constexpr int kAcross = kWidth / kVector, kDown = 32 / kAcross;
    const int column = lane % kAcross * kVector;
    const int64_t feature = first_feature + min(column, features - kVector);
    const decltype(epilogue.of(0)) functions[] = {epilogue.of(feature + kEach)...};
    T* to = a.y + (first_row + lane / kAcross) * a.out + feature;
    strips.wait_full();  // only now, so that the features' parameters load meanwhile
#pragma unroll 2
    for (int top = 0; top < Strip::kRows; top += kDown, to += kDown * a.out) {
      const int row = top + lane / kAcross;
      const Place at = place_of(row, column);
      T z[2 * kVector];
      read_sides(z, row, column);
      Waiting<kVector> waiting[Epilogue::kResults + 1];
      const auto place = [&](int i) { return VectorPlace<kVector>{at, feature, i, waiting}; };
      const auto y = Vector<T, kVector>::rounded({on(functions[kEach], z, kEach, kVector, place(kEach))...});
      y.store_if(at.inside, to);
      if constexpr (kGathers) reinterpret_cast<Vector<T, kVector>&>(strip[row][column]) = y;
    }
  }

  // Each row's statistics. Neighbouring lanes take neighbouring chunks, so that their stores coalesce.
  __device__ __forceinline__ void gather_rows() const {
    constexpr int kChunk = Epilogue::kChunk, kAcross = kWidth / kChunk;
#pragma unroll 1
    for (int i = lane; i < rows * kAcross; i += 32) {
      const int row = i / kAcross, column = i % kAcross * kChunk, left = features - column;
      const int chunk = (first_feature + column) / kChunk;
      struct alignas(at_most(16, kChunk * sizeof(T))) Chunk {
        T y[kChunk];
      } const values = reinterpret_cast<const Chunk&>(strip[row][column]);
      if (left >= kChunk)
        epilogue.gather_chunk(values.y, first_row + row, chunk);
      else if (left > 0)
        epilogue.gather_chunk(values.y, first_row + row, chunk, left);
    }
  }

  // Each feature's mean and M2 over the strip.
  __device__ __forceinline__ void gather_features() const {
#pragma unroll 1
    for (int column = lane; column < features; column += 32) {
      const int64_t at = first_row / Strip::kRows * a.out + first_feature + column;
      store_moments(&strip[0][column], Strip::kPitch, rows, epilogue.partials, at);
    }
  }

  // `aligned` promises that the rows of y and of every further matrix start on 16-byte boundaries.
  __device__ __forceinline__ void run(bool aligned) const {
    if (rows <= 0 || features <= 0) return strips.wait_full();
    if (aligned)
      store_in_vectors(std::make_integer_sequence<int, kVector>{});
    else
      store_singly();
    if constexpr (kGathers) __syncwarp();
    if constexpr (Epilogue::kGathersRows) gather_rows();
    if constexpr (Epilogue::kStatistics) gather_features();
  }
};

}  // namespace fuselab::halves
