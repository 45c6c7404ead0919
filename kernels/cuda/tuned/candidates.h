// Lists the plans by which the tuned GEMM can compute a problem. cost_model.h chooses among them.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/tuned/plan.h"

namespace fuselab::tuned {

constexpr int kMostSplits = 16;
constexpr int kBandRows = 1024;  // that the rasterisation takes together in fp32, and twice as many in halves
constexpr int kLongestSmallSide = 1 << 15;  // the small kernel's indices have 32 bits

// Describes y^T = W x^T.
inline Descriptor with_operands_swapped(Descriptor d) {
  std::swap(d.m, d.n);
  std::swap(d.x_layout, d.weight_layout);
  return d;
}

// Returns the small kernel's plan, if it can compute the problem.
inline std::optional<Plan> small_plan(const Descriptor& d) {
  if (d.operand_type != ElementType::kFloat32) return {};
  if (!has_small_kernel(d.epilogue, d.weight_layout) || d.x_layout != OperandLayout::kRowMajor) return {};
  if (d.matrices > 1 || d.m > kSmallBatch || std::max(d.n, d.k) > kLongestSmallSide) return {};
  const int steps = ceil_div(d.k, 128);
  SmallGrid grid;
  grid.blocks = ceil_div(d.n, 4);
  grid.groups = ceil_div(d.m, 4);
  // At least the four warps that finish, and no more than lets every block start at once.
  const int most_warps = grid.blocks > 128 ? 16 : 32;
  grid.shares = std::max<int>(ceil_div(4, grid.groups), std::min(steps, most_warps / grid.groups));
  grid.rounds = ceil_div(steps, grid.shares);
  return Plan{{Method::kSmall, 0, 0}, {}, grid};
}

// Whether an operand in a half type has lines that start inside a 32-byte sector of L2, which makes them slow to fetch.
inline bool splits_sectors(const Descriptor& d) {
  const int64_t line_of_x = d.x_layout == OperandLayout::kRowMajor ? d.k : d.m;
  const int64_t line_of_weight = d.weight_layout == OperandLayout::kRowMajor ? d.k : d.n;
  return line_of_x % 16 != 0 || line_of_weight % 16 != 0;
}

// How many blocks share x. With an odd number of tiles across, a cluster of two costs a column of empty ones.
inline int cluster_of(const Descriptor& d, int tile_rows) {
  const int tiles_across = ceil_div(d.n, kFeatures);
  const bool is_even = tiles_across % 2 == 0;
  if (d.operand_type == ElementType::kFloat32) return is_even && tile_rows == 256 ? 2 : 1;
  return is_even || (splits_sectors(d) && tiles_across > 1) ? 2 : 1;
}

// Cuts the output into tiles, without split-K and for at most one block on each SM.
inline Schedule make_schedule(const Descriptor& d, int tile_rows) {
  Schedule s{};
  s.tile_rows = tile_rows;
  s.k_splits = 1;
  s.cluster = cluster_of(d, tile_rows);
  s.down = ceil_div(d.m, tile_rows);
  s.across = ceil_div(d.n, kFeatures * s.cluster);
  s.steps = ceil_div(d.k, kDepth);
  s.matrices = d.matrices;
  s.blocks = std::min(s.work_items(), d.sm_count / s.cluster * s.cluster);
  s.band = (d.operand_type == ElementType::kHalf ? 2 : 1) * kBandRows / tile_rows;
  return s;
}

// Calls `visit(schedule)` for each height of tile that is compiled, and each number of splits that it allows.
// `swapped` says that `d` describes the transposed product.
template <class Visit>
void for_each_tiling(const Descriptor& d, bool swapped, Visit visit) {
  const int shortest = swapped ? kShortestSwapped : 32;
  for (int tile_rows = 256; tile_rows >= shortest; tile_rows /= 2) {
    Schedule s = make_schedule(d, tile_rows);
    s.swapped = swapped;
    visit(s);
    if (tile_rows > kTallestSplit) continue;
    for (s.k_splits = 2; s.k_splits <= std::min(kMostSplits, s.steps); ++s.k_splits) {
      if (s.work_items() > 2 * d.sm_count) break;  // bounds the memory for partial sums
      s.blocks = std::min(s.work_items(), d.sm_count);
      visit(s);
    }
  }
}

// Swapping pays only where the weight is the smaller operand. TMA then reads x, and reads a transposed one only if it
// is aligned. That kernel is compiled only for the backward pass, whose weight is transposed too.
inline bool may_swap(const Descriptor& d) {
  if (d.epilogue == EpilogueKind::kStatistics || d.epilogue == EpilogueKind::kNormalising || d.m <= d.n) return false;
  return d.x_layout == OperandLayout::kRowMajor || (d.weight_layout == OperandLayout::kTransposed && d.x_aligned);
}

// Reorders a schedule so that all tiles of the same features run at the same time, if they fit on the GPU together.
inline std::optional<Schedule> for_the_whole_batch(Schedule s) {
  const int column = s.down * s.k_splits;  // the work items of the same features
  if (s.down > kMostTilesDown || column > s.blocks) return {};
  s.whole_batch = true;
  s.band = s.down;
  if (s.waits()) {
    // Nsight Compute cannot launch a cooperative grid of clusters.
    s.across *= s.cluster;
    s.cluster = 1;
    // Each wave takes whole columns of tiles, so no block waits for an item that has not started.
    s.blocks -= s.blocks % column;
  }
  return s;
}

// Calls `visit(schedule)` for each way to compute the problem on the tensor cores. There is always one.
template <class Visit>
void for_each_schedule(const Descriptor& d, Visit visit) {
  if (d.operand_type == ElementType::kHalf) {
    for (const int tile_rows : {256, 192, 128, 64}) visit(make_schedule(d, tile_rows));
    return;
  }
  for_each_tiling(d, /*swapped=*/false, visit);
  if (may_swap(d)) for_each_tiling(with_operands_swapped(d), /*swapped=*/true, visit);
  if (d.epilogue == EpilogueKind::kNormalising && !d.whole_batch_refused)
    for_each_tiling(d, /*swapped=*/false, [&](const Schedule& s) {
      if (const auto whole = for_the_whole_batch(s)) visit(*whole);
    });
}

inline Method method_of(const Schedule& s) {
  if (s.swapped) return Method::kSwapped;
  return s.whole_batch ? Method::kWholeBatch : Method::kTiles;
}

inline Plan plan_of(const Schedule& s) { return {{method_of(s), s.tile_rows, s.k_splits}, s, {}}; }

// Calls `visit(plan)` for each plan.
template <class Visit>
void for_each_plan(const Descriptor& d, Visit visit) {
  if (const auto small = small_plan(d)) visit(*small);
  for_each_schedule(d, [&](const Schedule& s) { visit(plan_of(s)); });
}

// Returns the plan that has that config, if there is one.
inline std::optional<Plan> plan_with(const Descriptor& d, const Config& config) {
  std::optional<Plan> found;
  for_each_plan(d, [&](const Plan& plan) {
    if (plan.config == config) found = plan;
  });
  return found;
}

}  // namespace fuselab::tuned
