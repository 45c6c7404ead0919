// An epilogue as a pass of its own over a GEMM's output: each value is read once and written once.
#pragma once

#include "cuda/common/batchnorm.cuh"

namespace fuselab {

// A warp takes 128 neighbouring features of four rows, with one 16-byte load a row in each lane.
struct Pass {
  static constexpr int kWarps = 8, kRowsEach = 4, kFeatures = 128, tile_rows = kWarps * kRowsEach;
  explicit Pass(const Problem&) {}

  template <class Epilogue>
  void launch(const Problem& p, Epilogue epilogue) const;
};

// One feature's mean and M2 over a tile of y that is in cache.
__device__ inline void column_statistics(const Operands& a, const Tile& tile, int64_t feature,
                                         const Partials& partials) {
  const int rows = at_most(Pass::tile_rows, a.batch - tile.row);
  const float* y = a.y + tile.row * a.out + feature;
  float sum = 0, m2 = 0;
  for (int row = 0; row < rows; ++row) sum += y[row * a.out];
  const float mean = sum / rows;
  for (int row = 0; row < rows; ++row) m2 += (y[row * a.out] - mean) * (y[row * a.out] - mean);
  partials.mean[tile.group * a.out + feature] = mean, partials.m2[tile.group * a.out + feature] = m2;
}

// Reads z from the operands' x. An epilogue that computes nothing must be given y there.
template <bool kAligned, class Epilogue>
__global__ __launch_bounds__(32 * Pass::kWarps) void epilogue_pass(Operands a, Epilogue epilogue) {
  const Tile tile(a.out, Pass::tile_rows, Pass::kFeatures);
  if constexpr (Epilogue::kComputes) {
    constexpr int kStride = kAligned ? 1 : 32;
    const int64_t row = tile.row + threadIdx.x / 32 * Pass::kRowsEach;
    const int64_t feature = tile.feature + threadIdx.x % 32 * (kAligned ? 4 : 1), first = row * a.out + feature;
    const auto left = [&](int r) -> int { return row + r < a.batch ? a.out - feature : 0; };
    Quad z[Pass::kRowsEach];
#pragma unroll
    for (int r = 0; r < Pass::kRowsEach; ++r) z[r] = Quad::load<kAligned, kStride>(a.x + first + r * a.out, left(r));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto apply = epilogue.of(at_most(feature + i * kStride, a.out - 1));
#pragma unroll
      for (int r = 0; r < Pass::kRowsEach; ++r) z[r].v[i] = apply(z[r].v[i], a.place(row + r, feature + i * kStride));
    }
#pragma unroll
    for (int r = 0; r < Pass::kRowsEach; ++r) z[r].template store<kAligned, kStride>(a.y + first + r * a.out, left(r));
  }
  if constexpr (Epilogue::kGathersRows || Epilogue::kStatistics) __syncthreads();
  if constexpr (Epilogue::kGathersRows)
    epilogue.gather(a.y, {tile.row, Pass::tile_rows, tile.feature, Pass::kFeatures}, threadIdx.x, blockDim.x);
  if constexpr (Epilogue::kStatistics)
    if (const int64_t feature = tile.feature + threadIdx.x; threadIdx.x < Pass::kFeatures && feature < a.out)
      column_statistics(a, tile, feature, epilogue.partials);
}

template <class Epilogue>
void Pass::launch(const Problem& p, Epilogue epilogue) const {
  const bool aligned = rows_aligned(p.x, p.out) && rows_aligned(p.y, p.out);
  const auto kernel = aligned ? epilogue_pass<true, Epilogue> : epilogue_pass<false, Epilogue>;
  kernel<<<count_tiles(p, tile_rows, kFeatures), 32 * kWarps, 0, stream_of(p)>>>(Operands(p), epilogue);
}

}  // namespace fuselab
