// What a GEMM does with a finished tile of x W^T, while that tile is still in cache.
//
// A Gemm has `kTileRows` and `run(problem, epilogue)`, which calls `epilogue(tile)` once for each tile of that height.
// `run` may be given an `after_block` too, for a Gemm whose threads each finish a block of many tiles at a stretch.
// For a gate it has `run_gated(problem, gate, epilogue)`, which calls `epilogue(tile, sides)`; see gate.h.
#pragma once

#include "cpu/common/batchnorm.h"
#include "cpu/common/gate.h"
#include "cpu/common/sigmoid.h"

namespace fuselab {

// y = step(y + bias, feature) over a tile.
template <class Step>
void apply(const Problem& p, const Tile& tile, Step step) {
  const float* bias = p.bias;
  for (int64_t r = 0; r < tile.rows; ++r) {
    float* y = tile.line(p, r) - tile.feature;
    const int64_t end = tile.feature + tile.features;
    if (bias) {
#pragma omp simd
      for (int64_t f = tile.feature; f < end; ++f) y[f] = step(y[f] + bias[f], f);
    } else {
#pragma omp simd
      for (int64_t f = tile.feature; f < end; ++f) y[f] = step(y[f], f);
    }
  }
}

struct SigmoidResidual {
  float factor;
  float operator()(float z, int64_t) const { return sigmoid(z) * factor + z; }
};

template <class Gemm, class Step>
void fuse(const Problem& p, Step step) {
  Gemm::run(p, [&](const Tile& tile) { apply(p, tile, step); });
}

template <class Gemm>
void fuse_nothing(const Problem& p) {
  fuse<Gemm>(p, [](float z, int64_t) { return z; });
}

// In training mode no tile knows the batch's statistics, so a normalising pass follows.
template <class Gemm>
void fuse_scale_batchnorm(const Problem& p) {
  const auto scaled = [scale = p.norm.scale](float z, int64_t f) { return z * scale[f]; };
  if (!p.norm.training)
    return fuse<Gemm>(p, [scaled, affine = affine_from(p, {})](float z, int64_t f) { return affine(scaled(z, f), f); });
  const Partials partials = Partials::allocate(p, Gemm::kTileRows);
  Gemm::run(p, [&](const Tile& tile) { apply(p, tile, scaled), tile_statistics(p, tile, partials); });
  transform(p, affine_from(p, partials));
}

template <class Gemm>
struct GemmKernels {
  explicit GemmKernels(const char* name) {
    Kernel(name, Model::kLinear, fuse_nothing<Gemm>);
    Kernel(name, Model::kSigmoidResidual, [](const Problem& p) { fuse<Gemm>(p, SigmoidResidual{p.factor}); });
    Kernel(name, Model::kScaleBatchNorm, fuse_scale_batchnorm<Gemm>);
  }
};

// The frame around the ladder's rungs: threads share out the tiles, and `product` writes x W^T into one.
constexpr int64_t kSide = 64;

template <void (*product)(const Problem&, const Tile&)>
struct TileByTile {
  static constexpr int64_t kTileRows = kSide;

  template <class Epilogue, class... AfterBlock>
  static void run(const Problem& p, Epilogue epilogue, AfterBlock...) {
    for_each_tile(p, kSide, kSide, p.in, [&](const Tile& tile) { product(p, tile), epilogue(tile); });
  }

  template <class Epilogue>
  static void run_gated(const Problem& p, Gate gate, const Epilogue& epilogue) {
    gate_tile_by_tile(p, gate, product, epilogue);
  }
};

}  // namespace fuselab
