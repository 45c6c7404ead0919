// An epilogue as a pass of its own over a GEMM's output: each value is read once and written once.
#pragma once

#include "cuda/common/batchnorm.cuh"
#include "cuda/common/vector_place.cuh"

namespace fuselab {

// A warp takes 128 neighbouring features of four rows, with one load of four values a row in each lane.
struct Pass {
  static constexpr int kWarps = 8, kRowsEach = 4, kFeatures = 128, tile_rows = kWarps * kRowsEach;
  explicit Pass(const Call&) {}

  template <class T, class Epilogue>
  void launch(const ProblemOf<T>& p, Epilogue epilogue) const;
};

// Stores one feature's mean and M2 at that index. Its values are near at hand, `pitch` apart.
template <class T>
__device__ void store_moments(const T* y, int64_t pitch, int rows, const Partials& partials, int64_t at) {
  float sum = 0, m2 = 0;
  for (int row = 0; row < rows; ++row) sum += float(y[row * pitch]);
  const float mean = sum / rows;
  for (int row = 0; row < rows; ++row) m2 += (float(y[row * pitch]) - mean) * (float(y[row * pitch]) - mean);
  partials.mean[at] = mean;
  partials.m2[at] = m2;
}

// Gathers the statistics that an epilogue wants, if any, from the tile of y that this block has just stored.
template <int kRows, int kFeatures, class T, class Epilogue>
__device__ void gather_from_y(const OperandsOf<T>& a, const Epilogue& epilogue, const Tile& tile) {
  if constexpr (Epilogue::kGathersRows || Epilogue::kStatistics) __syncthreads();
  if constexpr (Epilogue::kGathersRows)
    epilogue.gather(a.y, {tile.row, kRows, tile.feature, kFeatures}, threadIdx.x, blockDim.x);
  if constexpr (Epilogue::kStatistics)
    if (const int64_t feature = tile.feature + threadIdx.x; threadIdx.x < kFeatures && feature < a.out)
      store_moments(a.y + tile.row * a.out + feature, a.out, at_most(kRows, a.batch - tile.row), epilogue.partials,
                    tile.group * a.out + feature);
}

// The places of a thread's values: four features in each of its rows. Aligned ones are neighbours, and others 32 apart.
template <bool kAligned, class T, class Epilogue>
struct QuadPlaces {
  const OperandsOf<T>& a;
  int64_t row, feature;
  Waiting<4> waiting[Pass::kRowsEach][Epilogue::kResults + 1];

  __device__ __forceinline__ auto of(int r, int i) {
    if constexpr (kAligned)
      return VectorPlace<4>{a.place(row + r, feature), at_most(feature, a.out - 4), i, waiting[r]};
    else
      return a.place(row + r, feature + 32 * i);
  }
};

// Reads z from the operands' x. An epilogue that computes nothing must be given y there.
template <bool kAligned, class T, class Epilogue>
__global__ __launch_bounds__(32 * Pass::kWarps) void epilogue_pass(OperandsOf<T> a, Epilogue epilogue) {
  const Tile tile(a.out, Pass::tile_rows, Pass::kFeatures);
  if constexpr (Epilogue::kComputes) {
    constexpr int kStride = kAligned ? 1 : 32;
    const int64_t row = tile.row + threadIdx.x / 32 * Pass::kRowsEach;
    const int64_t feature = tile.feature + threadIdx.x % 32 * (kAligned ? 4 : 1), first = row * a.out + feature;
    const auto left = [&](int r) -> int { return row + r < a.batch ? a.out - feature : 0; };
    Quad z[Pass::kRowsEach];
#pragma unroll
    for (int r = 0; r < Pass::kRowsEach; ++r) z[r] = Quad::load<kAligned, kStride>(a.x + first + r * a.out, left(r));
    QuadPlaces<kAligned, T, Epilogue> places{a, row, feature};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto apply = epilogue.of(at_most(feature + i * kStride, a.out - 1));
#pragma unroll
      for (int r = 0; r < Pass::kRowsEach; ++r) z[r].v[i] = apply(z[r].v[i], places.of(r, i));
    }
#pragma unroll
    for (int r = 0; r < Pass::kRowsEach; ++r) z[r].template store<kAligned, kStride>(a.y + first + r * a.out, left(r));
  }
  gather_from_y<Pass::tile_rows, Pass::kFeatures>(a, epilogue, tile);
}

// Both sides of four features of a gate.
struct SideQuads {
  Quad a, b;

  // `z` is side a of the first feature. The others are kStride features apart, and `left` is as for a Quad.
  template <Gate kGate, bool kAligned, int kStride, class T>
  __device__ static SideQuads load(const T* z, int64_t out, int left) {
    if constexpr (kGate == Gate::kHalves) {
      return {Quad::load<kAligned, kStride>(z, left), Quad::load<kAligned, kStride>(z + out, left)};
    } else if constexpr (kAligned) {
      const Quad low = Quad::load<true>(z, left), high = Quad::load<true>(z + 4, left);
      return {{low.v[0], low.v[2], high.v[0], high.v[2]}, {low.v[1], low.v[3], high.v[1], high.v[3]}};
    } else {
      return {Quad::load<false, 2 * kStride>(z, 2 * left), Quad::load<false, 2 * kStride>(z + 1, 2 * left)};
    }
  }
};

// The pass of a gate, whose z is twice as wide as y.
template <bool kAligned, class T, class Epilogue>
__global__ __launch_bounds__(32 * Pass::kWarps) void gate_pass(OperandsOf<T> a, Epilogue epilogue) {
  constexpr Gate kGate = Epilogue::kGate;
  constexpr int kStride = kAligned ? 1 : 32;
  const Tile tile(a.out, Pass::tile_rows, Pass::kFeatures);
  const int64_t row = tile.row + threadIdx.x / 32 * Pass::kRowsEach;
  const int64_t feature = tile.feature + threadIdx.x % 32 * (kAligned ? 4 : 1);
  const auto left = [&](int r) -> int { return row + r < a.batch ? a.out - feature : 0; };
  SideQuads z[Pass::kRowsEach];
#pragma unroll
  for (int r = 0; r < Pass::kRowsEach; ++r) {
    const T* first = a.x + (row + r) * 2 * a.out + column_of(kGate, feature, 0, a.out);
    z[r] = SideQuads::load<kGate, kAligned, kStride>(first, a.out, left(r));
  }
  QuadPlaces<kAligned, T, Epilogue> places{a, row, feature};
  Quad y[Pass::kRowsEach];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto apply = epilogue.of(at_most(feature + i * kStride, a.out - 1));
#pragma unroll
    for (int r = 0; r < Pass::kRowsEach; ++r) y[r].v[i] = apply(z[r].a.v[i], z[r].b.v[i], places.of(r, i));
  }
#pragma unroll
  for (int r = 0; r < Pass::kRowsEach; ++r)
    y[r].template store<kAligned, kStride>(a.y + (row + r) * a.out + feature, left(r));
}

template <bool kAligned, class T, class Epilogue>
auto pass_for() {
  if constexpr (Epilogue::kGate == Gate::kNone)
    return epilogue_pass<kAligned, T, Epilogue>;
  else
    return gate_pass<kAligned, T, Epilogue>;
}

template <class T, class Epilogue>
void Pass::launch(const ProblemOf<T>& p, Epilogue epilogue) const {
  const bool aligned = rows_aligned(p.x, p.out) && rows_aligned(p.y, p.out) && epilogue.has_aligned_tensors();
  const auto kernel = aligned ? pass_for<true, T, Epilogue>() : pass_for<false, T, Epilogue>();
  kernel<<<count_tiles(p, tile_rows, kFeatures), 32 * kWarps, 0, stream_of(p)>>>(OperandsOf<T>(p), epilogue);
}

}  // namespace fuselab
