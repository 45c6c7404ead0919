// The tuned GEMM for bf16 and fp16 on Hopper. It has the scheduler and the pipeline of tuned/gemm.cuh, and computes
// the same transposed tiles, but there is nothing to split: wgmma reads both operands as TMA has left them.
//
// The product is then so fast that the epilogue can take as long. So the epilogue has warps of its own, which work on
// one tile while the tensor cores multiply the next. z never leaves the SM.
//
//   warps 0-7    two consumer warpgroups, 64 columns of z each; see mainloop.cuh.
//   warps 8-15   the epilogue, a strip of 32 rows each; see epilogue.cuh.
//   warp 16      the producer: one thread loads both operands by TMA. A cluster of two shares x by multicast.
#pragma once

#include "cuda/half/epilogue.cuh"
#include "cuda/half/mainloop.cuh"

namespace fuselab::halves {

constexpr int kProducerWarp = kConsumerWarps + kEpilogueWarps;
constexpr int kThreads = 32 * (kProducerWarp + 4);  // registers are shared out by whole warpgroups

// An operand as TMA sees it.
struct Fetched {
  CUtensorMap map;
  bool transposed;

  // Where the panel of that row and column starts, in the order of the map's dimensions.
  __device__ int2 coordinates(int row, int column) const { return transposed ? int2{row, column} : int2{column, row}; }
};

template <class T>
struct Arguments {
  Fetched x, weight;
  OperandsOf<T> operands;
  Schedule schedule;
  bool rows_aligned;  // those of y and of every further matrix
};

struct Corner {
  int row, feature;
};

// Calls `visit(corner)` for each of this block's tiles. A whole warp must call it. Finding a tile takes divisions, and
// as long as a step of the main loop, so each lane finds one of the next 32.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Schedule& schedule, Visit visit) {
  Corner found{};
  int lane = 0;  // that has this item
#pragma unroll 1
  for (int item = blockIdx.x; item < schedule.work_items(); item += gridDim.x, lane = (lane + 1) % 32) {
    if (lane == 0) {
      const Work work = schedule[min(item + threadIdx.x % 32 * gridDim.x, schedule.work_items() - 1u)];
      found = {work.row, work.feature};
    }
    visit(Corner{__shfl_sync(kAllLanes, found.row, lane), __shfl_sync(kAllLanes, found.feature, lane)});
  }
}

template <int kRows, Gate kGate, class T>
__device__ __forceinline__ void fetch_step(const Arguments<T>& args, Corner tile, int column, uint32_t stage,
                                           ptx::Barrier full) {
  using L = Layout<kRows>;
  full.arrive_expecting(L::kStageBytes);
#pragma unroll
  for (int panel = 0; panel < L::kWeightPanels; ++panel) {
    const int2 at = args.weight.coordinates(first_column_of<kGate>(panel, tile.feature, args.operands.out), column);
    ptx::tma_load(stage + panel * Panel::kBytes, args.weight.map, at.x, at.y, full);
  }
#pragma unroll
  for (int panel = 0; panel < L::kXPanels; ++panel) {
    const int2 at = args.x.coordinates(tile.row + panel * Panel::kSide, column);
    const uint32_t to = stage + L::kXAt + panel * Panel::kBytes;
    if (args.schedule.cluster == 1)
      ptx::tma_load(to, args.x.map, at.x, at.y, full);
    else if (panel % 2 == blockIdx.x % 2)
      ptx::tma_load_multicast(to, args.x.map, at.x, at.y, full);
  }
}

template <int kRows, Gate kGate, class T>
__device__ __forceinline__ void produce(const Arguments<T>& args, typename Layout<kRows>::Stages stages) {
  for_each_tile(args.schedule, [&](Corner tile) {
#pragma unroll 1
    for (int step = 0; step < args.schedule.steps; ++step) {
      stages.wait_empty();
      if (ptx::is_elected()) fetch_step<kRows, kGate>(args, tile, step * kDepth, stages.buffer(), stages.full());
      __syncwarp();
      stages.advance();
    }
  });
}

template <Gate kGate, class T, class Loop>
__device__ __forceinline__ void consume(const Arguments<T>& args, Loop loop) {
  const OperandsOf<T>& a = args.operands;
  for_each_tile(args.schedule, [&](Corner tile) {
    T bias[2] = {};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int column = first_column_of<kGate>(loop.panel, tile.feature, a.out) + loop.column_in_panel(which);
      if (a.bias && column < sides_of(kGate) * a.out) bias[which] = a.bias[column];
    }
    loop.multiply(args.schedule.steps);
    loop.hand_over({bias[0], bias[1]});
  });
}

// The epilogue's warps take the strips in turn, so each always has the same stage. In a short tile some get none.
template <int kRows, class T, class Epilogue>
__device__ __forceinline__ void finish(const Arguments<T>& args, const Epilogue& epilogue, Strips strips) {
  using Finisher = StripEpilogue<T, Epilogue>;
  constexpr int kStrips = kRows / Strip::kRows;
  strips.stage = __shfl_sync(kAllLanes, threadIdx.x / 32 - kConsumerWarps, 0);
  auto* strip = static_cast<typename Finisher::Row*>(__cvta_shared_to_generic(strips.buffer()));
  int next = strips.stage;  // the warp's next strip, counted from the top of this tile
  for_each_tile(args.schedule, [&](Corner tile) {
    if (next < kStrips) {
      const int row = tile.row + next * Strip::kRows, feature = tile.feature / sides_of(Epilogue::kGate);
      Finisher{args.operands, epilogue, strips, strip, row, feature}.run(args.rows_aligned);
      __syncwarp();
      if (threadIdx.x % 32 == 0) strips.empty().arrive();
      strips.parity ^= 1;
      next += kEpilogueWarps;
    }
    next -= kStrips;
  });
}

template <int kRows, bool kWeightTransposed, class T, class Epilogue>
__global__ __launch_bounds__(kThreads, 1) void half_gemm(const __grid_constant__ Arguments<T> args,
                                                         const __grid_constant__ Epilogue epilogue) {
  using L = Layout<kRows>;
  extern __shared__ __align__(1024) char memory[];
  const uint32_t base = __cvta_generic_to_shared(memory), barriers = base + L::kBarriersAt;
  const typename L::Stages stages{base, barriers};
  const Strips strips{base + stages.kBytes, barriers + stages.kBarrierBytes};
  const int cluster = args.schedule.cluster;
  if (threadIdx.x == 0) {
    stages.init(kConsumerWarps * cluster);
    strips.init(/*readers=*/1, /*writers=*/kConsumerWarps);
    ptx::fence_barrier_init();
    ptx::prefetch_tensor_map(args.x.map);
    ptx::prefetch_tensor_map(args.weight.map);
  }
  ptx::sync_cluster();

  // Each role ends by waiting for the cluster: a block must outlive the other's signals to it.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < kConsumerWarps) {
    ptx::grow_registers<160>();
    if (args.x.transposed)
      consume<Epilogue::kGate>(args, MainLoop<kRows, T, true, kWeightTransposed>{stages, strips, cluster});
    else
      consume<Epilogue::kGate>(args, MainLoop<kRows, T, false, kWeightTransposed>{stages, strips, cluster});
    ptx::sync_cluster();
  } else if (warp < kProducerWarp) {
    ptx::shrink_registers<64>();
    finish<kRows>(args, epilogue, strips);
    ptx::sync_cluster();
  } else {
    ptx::shrink_registers<32>();
    if (warp == kProducerWarp) produce<kRows, Epilogue::kGate>(args, stages);
    ptx::sync_cluster();
  }
}

}  // namespace fuselab::halves
