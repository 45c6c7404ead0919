// Runs a generated epilogue on the CPU: on each tile that a GEMM finishes, or as a pass of its own.
#pragma once

#include "cpu/common/batchnorm.h"
#include "traced/epilogue.h"

namespace fuselab {

// y = epilogue(z + bias) over a tile. The epilogue comes by value, so that no store can be thought to change it.
template <bool kBias, class Epilogue>
void apply_traced(const Problem& p, const Tile& tile, const float* z, const Epilogue epilogue) {
  const float* bias = p.bias;
  const int64_t first = tile.feature, end = first + tile.features, out = p.out;
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const float* from = z + row * out;
    float* to = p.y + row * out;
#pragma omp simd
    for (int64_t f = first; f < end; ++f) to[f] = epilogue.of(f)(kBias ? from[f] + bias[f] : from[f], Place{row, true});
  }
}

template <class Epilogue>
void gather_rows(const Problem& p, const Tile& tile, const Epilogue epilogue) {
  constexpr int kChunk = Epilogue::kChunk;
  const int64_t first = tile.feature / kChunk, end = first + tile.features / kChunk, rest = tile.features % kChunk;
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const float* y = p.y + row * p.out;
#pragma GCC ivdep
    for (int64_t chunk = first; chunk < end; ++chunk) epilogue.gather_chunk(y + chunk * kChunk, row, chunk);
    if (rest) epilogue.gather_chunk(y + end * kChunk, row, end, rest);
  }
}

// `for_each(finish)` calls `finish(tile)` for each tile of that height, once z holds it.
template <class Epilogue, class ForEach>
void finish_tiles(const Problem& p, const float* z, int64_t tile_rows, ForEach for_each) {
  Epilogue epilogue(p);
  if constexpr (Epilogue::kStatistics) epilogue.partials = Partials::allocate(p, tile_rows);
  for_each([&](const Tile& tile) {
    if (p.bias)
      apply_traced<true>(p, tile, z, epilogue);
    else if (Epilogue::kComputes)
      apply_traced<false>(p, tile, z, epilogue);
    if constexpr (Epilogue::kGathersRows) gather_rows(p, tile, epilogue);
    if constexpr (Epilogue::kStatistics) tile_statistics(p, tile, epilogue.partials);
  });
  if constexpr (Epilogue::kStatistics)
    merge(p, epilogue.partials, epilogue.whole_batch().mean, epilogue.whole_batch().m2);
}

template <class Gemm, class Epilogue>
void launch_inside(const Problem& p) {
  finish_tiles<Epilogue>(p, p.y, Gemm::kTileRows, [&](auto finish) { Gemm::run(p, finish); });
}

// Reads z from the Problem's x. An epilogue that computes nothing must be given y there.
template <class Epilogue>
void launch_pass(const Problem& p) {
  constexpr int64_t kRows = Epilogue::kStatistics ? 32 : 4;
  finish_tiles<Epilogue>(p, p.x, kRows, [&](auto finish) { for_each_tile(p, kRows, 1024, 1, finish); });
}

}  // namespace fuselab
