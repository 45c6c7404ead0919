// A thread packs a block of the weight that fills part of its L2 cache, and runs a long stretch of rows past it.
// The epilogue follows tile by tile, while the tile is in cache.
#include "cpu/tuned/gemm.h"

#include <omp.h>

#include "cpu/tuned/microkernel.h"
#include "cpu/tuned/packing.h"
#include "cpu/tuned/partition.h"
#include "cpu/tuned/skinny.h"

namespace fuselab {
namespace {

constexpr int64_t kTileRows = TunedGemm::kTileRows;
constexpr int64_t kDepth = 256;            // also the length of a sequential sum, and so a bound on the error
constexpr int64_t kBlockFloats = 1 << 16;  // 256 KiB of packed weight
// An x of up to kSmallX floats stays in cache, so blocks can be small. One on the stack saves an allocation.
constexpr int64_t kSmallX = 1 << 16, kStackFloats = 1 << 14;
constexpr int64_t kGateRows = 32 * kTileRows, kGateColumns = kBlockFloats / kDepth;  // the most in a run of a gate

static_assert(Share::kRowStep == kTileRows && Share::kFeatureStep % kWidestChunk == 0);

using Callback = TunedGemm::Callback;

void multiply_tile(const Problem& p, const Tile& tile, Destination to, int64_t column, int64_t depth,
                   const float* panels) {
  alignas(64) float copy[kDepth * kTileRows];
  Strip x{p.x + tile.row * p.in + column, p.in, 1};
  if (p.x_transposed) {  // read in place, its columns could all fall into one set of the cache
    copy_lines<kTileRows>(p.x + column * p.batch + tile.row, p.batch, tile.rows, depth, copy);
    x = {copy, 1, kTileRows};
  }
  // The rows of a strip are too short for the hardware to foresee, so the next strip's are fetched, a few each panel.
  const int64_t fetched_each = ceil_div(kRegisterRows, ceil_div(tile.features, kPanelWidth));
  for (int64_t r = 0; r < tile.rows; r += kRegisterRows, x.first += kRegisterRows * x.row_pitch) {
    int64_t next = tile.row + r + kRegisterRows;
    const int64_t end = p.x_transposed ? 0 : std::min(p.batch, next + kRegisterRows);
    for (int64_t f = 0; f < tile.features; f += kPanelWidth) {
      for (int64_t i = 0; i < fetched_each && next < end; ++i, ++next) prefetch(p.x + next * p.in + column, depth);
      const Tile part{tile.row + r, std::min<int64_t>(kRegisterRows, tile.rows - r), tile.feature + f,
                      std::min<int64_t>(kPanelWidth, tile.features - f)};
      microkernel_for(part)(to.from(r, f), part, x, panels + f * depth, depth, column > 0);
    }
  }
}

void multiply_block(const Problem& p, const Tile& block, Destination to, float* panels, const Callback& epilogue) {
  for (int64_t column = 0; column < p.in; column += kDepth) {
    const int64_t depth = std::min(kDepth, p.in - column);
    pack_block(p, block, column, depth, panels);
    for (int64_t r = 0; r < block.rows; r += kTileRows) {
      const Tile tile{block.row + r, std::min(kTileRows, block.rows - r), block.feature, block.features};
      multiply_tile(p, tile, to.from(r, 0), column, depth, panels);
      if (column + depth == p.in) epilogue(tile);
    }
  }
}

// Computes a block in its place in y. Without memory for its panels, they go on the stack.
void multiply_into_y(const Problem& p, const Tile& block, float* panels, const Callback& epilogue,
                     const Callback& after_block) {
  alignas(64) float on_stack[kStackFloats];
  multiply_block(p, block, Destination{block.line(p, 0), p.out}, panels ? panels : on_stack, epilogue);
  if (after_block) after_block(block);
}

// Computes a block of a gate's output. `wide` is the product, with all of z's columns. The last run of columns
// completes both sides, so the epilogue follows that run's tiles.
void multiply_both_sides(const Problem& wide, Gate gate, const Tile& block, float* buffer, float* panels,
                         const TunedGemm::GateCallback& epilogue) {
  const Runs runs(gate, block, wide.out / 2);
  for (int run = 0; run < runs.count; ++run) {
    const Tile& columns = runs.columns[run];
    const Destination to{buffer + run * runs.values_each(), columns.features};
    const auto after_tile = [&](const Tile& done) {
      if (run + 1 < runs.count) return;
      epilogue(Tile{done.row, done.rows, block.feature, block.features}, runs.sides_in(buffer, done.row - block.row));
    };
    multiply_block(wide, columns, to, panels, std::cref(after_tile));
  }
}

void multiply_skinny(const Problem& p, const Tile& tile) {
  p.batch == 1 ? dot_products<1>(p, tile) : dot_products<kVectors>(p, tile);
}

}  // namespace

void TunedGemm::multiply(const Problem& p, const Callback& epilogue, const Callback& after_block) {
  if (is_skinny(p))
    return for_each_tile(p, kTileRows, 64, p.in / 2, [&](const Tile& tile) {
      multiply_skinny(p, tile);
      epilogue(tile);
      if (after_block) after_block(tile);
    });

  const int64_t panels = ceil_div(p.out, kPanelWidth), deepest = std::min(kDepth, p.in);
  const int64_t cost = ceil_div(p.in, kLanes);  // in vector instructions
  const bool shared = worth_threads(p.batch * p.out * cost);
  if (!shared && panels * kPanelWidth * deepest <= kStackFloats)
    return multiply_into_y(p, Tile{0, p.batch, 0, p.out}, nullptr, epilogue, after_block);

  // A thread takes its share in blocks of about equal width, each as wide as the cache allows.
  const int64_t threads = shared ? omp_get_max_threads() : 1;
  const Share each = share_of_each(p.batch, p.out, threads);
  const int64_t block_floats = p.batch * p.in <= kSmallX ? kStackFloats : kBlockFloats;
  const int64_t panels_each = ceil_div(each.features, kPanelWidth);
  const int64_t blocks_each = ceil_div(panels_each, block_floats / deepest / kPanelWidth);
  const int64_t width = ceil_div(ceil_div(panels_each, blocks_each) * kPanelWidth, kWidestChunk) * kWidestChunk;
  const int64_t floats_each = width * deepest;
  float* memory = floats_each > kStackFloats ? p.scratch<float>(threads * floats_each) : nullptr;
  for_each_tile(p, each.rows, each.features, cost, [&](const Tile& share) {
    for (int64_t f = 0; f < share.features; f += width) {
      const Tile block{share.row, share.rows, share.feature + f, std::min(width, share.features - f)};
      multiply_into_y(p, block, memory ? memory + omp_get_thread_num() * floats_each : nullptr, epilogue, after_block);
    }
  });
}

void TunedGemm::multiply_gated(const Problem& p, Gate gate, const GateCallback& epilogue) {
  if (is_skinny(p)) return gate_tile_by_tile(p, gate, multiply_skinny, epilogue);
  Problem wide = p;
  wide.out = 2 * p.out;

  const int64_t cost = 2 * ceil_div(p.in, kLanes);
  const int64_t threads = worth_threads(p.batch * p.out * cost) ? omp_get_max_threads() : 1;
  const Share each = share_of_each(p.batch, p.out, threads);
  // A block's run of columns fills the panels. Its rows are enough to pay for packing those, and no more.
  const int64_t widest = kGateColumns / (gate == Gate::kInterleaved ? 2 : 1);
  const int64_t width = std::min(widest, each.features), height = std::min(kGateRows, each.rows);
  const int64_t panel_floats = kGateColumns * std::min(kDepth, p.in), floats_each = panel_floats + 2 * width * height;
  float* memory = p.scratch<float>(threads * floats_each);
  for_each_tile(p, each.rows, each.features, cost, [&](const Tile& share) {
    float* panels = memory + omp_get_thread_num() * floats_each;
    for (int64_t r = 0; r < share.rows; r += height)
      for (int64_t f = 0; f < share.features; f += width) {
        const Tile block{share.row + r, std::min(height, share.rows - r), share.feature + f,
                         std::min(width, share.features - f)};
        multiply_both_sides(wide, gate, block, panels + panel_floats, panels, epilogue);
      }
  });
}

}  // namespace fuselab
