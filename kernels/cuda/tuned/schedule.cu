#include <algorithm>

#include "cuda/tuned/schedule.cuh"

namespace fuselab::tuned {
namespace {

Schedule make_schedule(const Problem& p, int multiprocessors, int tile_rows, int k_splits, int cluster) {
  Schedule s{tile_rows, k_splits, cluster};
  s.down = ceil_div(p.batch, tile_rows), s.across = ceil_div(p.out, kFeatures * cluster),
  s.steps = ceil_div(p.in, kDepth);
  s.matrices = p.stack.matrices;
  s.blocks = std::min(s.work_items(), multiprocessors / cluster * cluster);
  s.band = 1024 / tile_rows;
  return s;
}

constexpr int kBytesEachNs = 3000;  // the memory's bandwidth

int64_t waves_of(const Schedule& s) { return ceil_div(s.work_items(), s.blocks); }

// In nanoseconds, fitted to sweeps of all schedules on an H100 and an H200. Only the order of the candidates matters.
int64_t cost_of(const Schedule& s) {
  const int64_t step = 410 + 11 * s.tile_rows / 2, epilogue = 500 + 22 * s.tile_rows;
  const int64_t reduction = s.k_splits > 1 ? 2300 + 7 * s.tile_rows * s.k_splits : 0;
  return waves_of(s) * (ceil_div(s.steps, s.k_splits) * step + epilogue + reduction);
}

template <class Visit>
void for_each_schedule(const Problem& p, Visit visit) {
  int device, multiprocessors;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  visit(make_schedule(p, multiprocessors, 256, 1, ceil_div(p.out, kFeatures) % 2 ? 1 : 2));
  for (const int tile_rows : {128, 64, 32})
    for (int k_splits = 1; k_splits <= at_most(16, ceil_div(p.in, kDepth)); ++k_splits) {
      const Schedule s = make_schedule(p, multiprocessors, tile_rows, k_splits, 1);
      if (k_splits > 1 && s.work_items() > 2 * multiprocessors) break;  // bounds the memory for partial sums
      visit(s);
    }
}

// Splitting x reads and writes it, and reads it once more if it is transposed.
int64_t cost_of_splitting(const Problem& p) {
  return p.stack.matrices * p.batch * p.in * (p.x_transposed ? 12 : 8) / kBytesEachNs;
}

struct Cheapest {
  int64_t cost = INT64_MAX;
  std::optional<Schedule> schedule;

  void offer(const Schedule& s, int64_t its_cost) {
    if (its_cost < cost) schedule = s, cost = its_cost;
  }
};

Cheapest usual(const Problem& p) {
  Cheapest best;
  for_each_schedule(p, [&](const Schedule& s) { best.offer(s, cost_of(s)); });
  return best;
}

}  // namespace

Schedule choose_schedule(const Problem& p) { return *usual(p).schedule; }

std::optional<Schedule> choose_swapped_schedule(const Problem& p) {
  if (p.batch <= p.out) return {};
  const Problem swapped = swap_operands(p);
  Cheapest best{usual(p).cost + cost_of_splitting(p) - cost_of_splitting(swapped)};
  for_each_schedule(swapped, [&](Schedule s) {
    s.swapped = true;
    const int64_t staging = waves_of(s) * 6 * s.tile_rows;
    if (s.tile_rows >= kShortestSwapped) best.offer(s, cost_of(s) + staging);
  });
  return best.schedule;
}

std::optional<Schedule> choose_whole_batch_schedule(const Problem& p) {
  const int64_t second_pass = 4000 + p.batch * p.out * 8 / kBytesEachNs;
  Cheapest best{usual(p).cost + second_pass};
  for_each_schedule(p, [&](Schedule s) {
    // Nsight Compute cannot launch a cooperative grid of clusters.
    if (s.down > 1 && s.cluster == 2) s = make_schedule(p, s.blocks, s.tile_rows, 1, 1);
    // Each wave takes whole columns of tiles, so no block waits for an item that has not started.
    const int column = s.down * s.k_splits;
    if (s.down > kMostTilesDown || column > s.blocks) return;
    s.whole_batch = true, s.band = s.down;
    if (!s.waits()) return best.offer(s, cost_of(s));
    s.blocks -= s.blocks % column;
    // Every wave reads all of x, which is hidden but takes power. And blocks that wait run at the pace of the slowest.
    const int64_t cooperative_launch = 3500, exchange = 1000 + 40 * s.down, reading_x = p.batch * p.in / 6000;
    best.offer(s, cost_of(s) * 103 / 100 + cooperative_launch + waves_of(s) * (exchange + reading_x));
  });
  return best.schedule;
}

}  // namespace fuselab::tuned
