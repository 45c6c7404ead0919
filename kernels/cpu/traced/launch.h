// Runs a generated epilogue on the CPU: on each tile that a GEMM finishes, or as a pass of its own.
#pragma once

#include "cpu/common/gate.h"
#include "cpu/common/second_pass.h"
#include "traced/epilogue.h"

namespace fuselab {

// y = epilogue(z + bias) over a tile. The epilogue comes by value, so that no store can be thought to change it.
template <bool kBias, class T, class Epilogue>
void apply_traced(const ProblemOf<T>& p, const Tile& tile, const T* z, const Epilogue epilogue) {
  const T* bias = p.bias;
  const int64_t first = tile.feature, end = first + tile.features, out = p.out;
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const T* from = z + row * out;
    T* to = p.y + row * out;
    for_each_lane(first, end, [&](int64_t f) FUSELAB_LAMBDA {
      const float sum = kBias ? from[f] + bias[f] : float(from[f]);
      to[f] = T(epilogue.of(f)(sum, Place{row, true}));
    });
  }
}

// The same for a gate: y = epilogue(a + its bias, b + its bias).
template <bool kBias, class T, class Epilogue>
void apply_gate(const ProblemOf<T>& p, const Tile& tile, const Sides<T> z, const Epilogue epilogue) {
  constexpr Gate kGate = Epilogue::kGate;
  const T* bias = p.bias;
  const int64_t first = tile.feature, features = tile.features, out = p.out;
  const int64_t apart = kGate == Gate::kInterleaved ? 1 : z.apart;  // as a constant, it lets a and b share their loads
  for (int64_t r = 0; r < tile.rows; ++r) {
    const T* from = z.first + r * z.pitch;
    T* to = tile.line(p, r);
    const Place place{tile.row + r, true};
    for_each_lane(0, features, [&](int64_t f) FUSELAB_LAMBDA {
      float a = from[column_of(kGate, f, 0, out)];
      float b = from[column_of(kGate, f, 0, out) + apart];
      if constexpr (kBias) {
        a += bias[column_of(kGate, first + f, 0, out)];
        b += bias[column_of(kGate, first + f, 1, out)];
      }
      to[f] = T(epilogue.of(first + f)(a, b, place));
    });
  }
}

template <class T, class Epilogue>
void gather_rows(const ProblemOf<T>& p, const Tile& tile, const Epilogue epilogue) {
  constexpr int kChunk = Epilogue::kChunk;
  const int64_t first = tile.feature / kChunk, end = first + tile.features / kChunk, rest = tile.features % kChunk;
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const T* y = p.y + row * p.out;
#pragma GCC ivdep
    for (int64_t chunk = first; chunk < end; ++chunk) epilogue.gather_chunk(y + chunk * kChunk, row, chunk);
    if (rest) epilogue.gather_chunk(y + end * kChunk, row, end, rest);
  }
}

// `for_each(finish, after_block)` calls `finish(tile)` for each tile of that height, once z holds it.
// It may call `after_block` as a Gemm does; see common/epilogues.h.
template <class Epilogue, class T, class ForEach>
void finish_tiles(const ProblemOf<T>& p, const T* z, int64_t tile_rows, ForEach for_each) {
  Epilogue epilogue(p);
  if constexpr (Epilogue::kStatistics) epilogue.partials = Partials::allocate(p, tile_rows);
  const auto finish = [&](const Tile& tile) {
    if (p.bias)
      apply_traced<true>(p, tile, z, epilogue);
    else if (Epilogue::kComputes)
      apply_traced<false>(p, tile, z, epilogue);
    if constexpr (Epilogue::kGathersRows) gather_rows(p, tile, epilogue);
    if constexpr (Epilogue::kStatistics) tile_statistics(p, tile, epilogue.partials);
  };
  if constexpr (Epilogue::kNormalises) {
    SecondPass second_pass(p, epilogue);
    for_each(finish, [&](const Tile& block) { second_pass.after_block(block); });
    second_pass.finish();
  } else {
    for_each(finish);
    if constexpr (Epilogue::kStatistics)
      merge(p, epilogue.partials, epilogue.whole_batch().mean, epilogue.whole_batch().m2);
  }
}

template <class Gemm, class Epilogue>
void launch_inside(const Problem& p) {
  if constexpr (Epilogue::kGate == Gate::kNone) {
    finish_tiles<Epilogue>(p, p.y, Gemm::kTileRows, [&](auto... steps) { Gemm::run(p, steps...); });
  } else {
    const Epilogue epilogue(p);
    Gemm::run_gated(p, Epilogue::kGate, [&](const Tile& tile, const Sides<float>& z) {
      p.bias ? apply_gate<true>(p, tile, z, epilogue) : apply_gate<false>(p, tile, z, epilogue);
    });
  }
}

// Reads z from the Problem's x. An epilogue that computes nothing must be given y there.
template <class Epilogue, class T>
void launch_pass(const ProblemOf<T>& p) {
  constexpr Gate kGate = Epilogue::kGate;
  constexpr int64_t kRows = Epilogue::kStatistics ? 32 : 4, kFeatures = 1024;
  if constexpr (kGate == Gate::kNone) {
    finish_tiles<Epilogue>(p, p.x, kRows, [&](auto finish, auto...) { for_each_tile(p, kRows, kFeatures, 1, finish); });
  } else {
    const Epilogue epilogue(p);
    const int64_t pitch = 2 * p.out, apart = column_of(kGate, 0, 1, p.out);
    for_each_tile(p, kRows, kFeatures, 2, [&](const Tile& tile) {
      const T* first = p.x + tile.row * pitch + column_of(kGate, tile.feature, 0, p.out);
      apply_gate<false>(p, tile, Sides<T>{first, pitch, apart}, epilogue);
    });
  }
}

}  // namespace fuselab
