// Predicts the time of each plan of the tuned GEMM, and chooses the fastest.
#pragma once

#include "cuda/tuned/candidates.h"

namespace fuselab::tuned {

// The constants were fitted to timings of all plans on an H100 and an H200; benchmarks/fit_cost_model.py fits them
// again. Times are in nanoseconds. Only the order of the plans matters, so what they all pay is left out.
// fuselab/build/plans.py has the names as well.
struct CostModel {
  double step = 410, step_per_row = 5.5;           // one step of the main loop, by the height of the tile
  double epilogue = 500, epilogue_per_row = 22;    // of one tile
  double reduction = 2300, reduction_per_row = 7;  // of split-K; each split's rows count
  double staging_per_row = 6;                      // to transpose a swapped tile back
  double bytes_per_ns = 3000;                      // the memory's bandwidth
  double second_pass = 4000;                       // beside its memory traffic
  // These are for blocks that wait for each other's statistics.
  double cooperative_launch = 3500;
  double exchange = 1000, exchange_per_tile = 40;  // in each wave, by the tiles down the batch
  double waiting_percent = 3;                      // they run at the pace of the slowest
  double x_values_per_ns = 6000;                   // every wave reads all of x, which is hidden but takes power
  // The kernel for half types has only these. Its epilogue runs beside the next tile.
  double half_step = 190, half_step_per_row = 1.6;
  double hand_over_per_row = 9.5;  // of one tile
};

constexpr int bytes_of(ElementType type) { return type == ElementType::kFloat32 ? 4 : 2; }

inline int64_t waves_of(const Schedule& s) { return ceil_div(s.work_items(), s.blocks); }

// The GEMM's own kernel takes as long as its busiest block, which has one work item in each wave.
inline int64_t cost_of_tiles(const Schedule& s, const CostModel& model) {
  const double step = model.step + model.step_per_row * s.tile_rows;
  double item = ceil_div(s.steps, s.k_splits) * step + model.epilogue + model.epilogue_per_row * s.tile_rows;
  if (s.k_splits > 1) item += model.reduction + model.reduction_per_row * s.tile_rows * s.k_splits;
  if (s.swapped) item += model.staging_per_row * s.tile_rows;
  return waves_of(s) * item;
}

// Splitting reads x, twice if it is transposed, and writes two fp16 halves.
inline int64_t cost_of_splitting(const Descriptor& d, const CostModel& model) {
  const int reads = d.x_layout == OperandLayout::kTransposed ? 2 : 1;
  const int bytes_each = reads * bytes_of(d.operand_type) + 2 * 2;
  return d.matrices * d.m * d.k * bytes_each / model.bytes_per_ns;
}

// BatchNorm's second pass reads and writes y. For a gate's, z is written and read.
inline int64_t cost_of_second_pass(const Descriptor& d, const CostModel& model) {
  const int64_t traffic = d.m * d.n * 2 * bytes_of(d.output_type) / model.bytes_per_ns;
  return model.second_pass + traffic;
}

// What it adds that blocks wait for each other.
inline int64_t cost_of_waiting(const Descriptor& d, const Schedule& s, const CostModel& model) {
  const int64_t lag = cost_of_tiles(s, model) * model.waiting_percent / 100;
  const int64_t reading_x = d.m * d.k / model.x_values_per_ns;
  const double exchange = model.exchange + model.exchange_per_tile * s.down;
  return lag + model.cooperative_launch + waves_of(s) * (exchange + reading_x);
}

inline int64_t cost_in_a_half_type(const Schedule& s, const CostModel& model) {
  const double step = model.half_step + model.half_step_per_row * s.tile_rows;
  return waves_of(s) * (s.steps * step + model.hand_over_per_row * s.tile_rows);
}

// Predicts the time of a schedule, with the passes before and after it.
inline int64_t cost_of(const Descriptor& d, const Schedule& s, const CostModel& model) {
  if (d.operand_type == ElementType::kHalf) return cost_in_a_half_type(s, model);
  int64_t cost = cost_of_splitting(s.swapped ? with_operands_swapped(d) : d, model) + cost_of_tiles(s, model);
  if (s.waits()) cost += cost_of_waiting(d, s, model);
  if (needs_second_pass(d, method_of(s))) cost += cost_of_second_pass(d, model);
  return cost;
}

// Every block of the small kernel reads all of x, so past this much work the tensor cores win in spite of their two
// launches.
inline bool is_faster(const SmallGrid& grid) {
  const int64_t warps = int64_t{grid.blocks} * grid.groups * grid.shares;
  return grid.rounds <= 4 && warps * grid.rounds <= 12000;
}

// Returns the plan that should be fastest. Of two that cost the same, it takes the first.
inline Plan choose(const Descriptor& d, const CostModel& model = {}) {
  const auto small = small_plan(d);
  if (small && is_faster(small->small_grid)) return *small;
  Schedule best{};
  int64_t least = INT64_MAX;
  for_each_schedule(d, [&](const Schedule& s) {
    const int64_t cost = cost_of(d, s, model);
    if (cost >= least) return;
    best = s;
    least = cost;
  });
  return plan_of(best);
}

}  // namespace fuselab::tuned
