// An fp32-accurate GEMM on Hopper's fp16 tensor cores: x W^T = hi hi + hi lo + lo hi, with the halves of split.cuh.
// The method is Ootomo and Yokota's error-corrected GEMM (arXiv 2203.03341); docs/tuned.md says what is added here.
//
// x is split beforehand. The tile is computed transposed, which makes the weight wgmma's register operand: it is
// split on its way from shared memory, with a scale for each feature and step, and never copied. Tensor cores
// truncate as they accumulate, so they sum one step of 64 columns, and ordinary rounding adds the steps up.
//
// Where the batch is much larger than the features, the launcher swaps the operands, so that the smaller is the one
// split beforehand. Only the epilogue knows: everywhere else "x" is then the weight, and a "row" is a feature.
//
// For a gate the kernel's features are the columns of z, in an order that interleaves the sides; see gate.cuh.
//
// A batched product is one launch, whose work items run through the matrices.
//
// The kernel is persistent and warp-specialised: one block per SM loops over the tiles of schedule.h.
//   warps 0-7   two consumer warpgroups, 64 features each. They run mainloop.cuh and the epilogue.
//   warp 8      a producer: one thread loads the weight by TMA.
//   warp 9      a producer for x. In a cluster of two, one block multicasts hi and the other lo.
#pragma once

#include <type_traits>

#include "cuda/common/epilogues.cuh"
#include "cuda/tuned/epilogue.cuh"
#include "cuda/tuned/mainloop.cuh"

namespace fuselab::tuned {

constexpr int kThreads = 384;

template <int kRows, class Epilogue>
using LayoutFor = Layout<kRows, kIsStaged<Epilogue> || kCanSwap<kRows, Epilogue>>;

template <class Weight>
struct Arguments {
  Weight weight;
  CUtensorMap x_hi, x_lo;
  Operands operands;
  Fallback fallback;
  Schedule schedule;
  SplitKWorkspace workspace;
  StatisticsExchange exchange;
  const float* swapped_bias;  // if the schedule is swapped: a value for each of what the kernel takes for rows
  Stack stack;

  __device__ Operands operands_of(int matrix) const {
    Operands a = operands;
    a.y += matrix * a.batch * a.out;
    return a;
  }
  __device__ Fallback fallback_of(int matrix, int tile_rows) const {
    Fallback own = fallback;
    own.x.in_halves = false;  // as constants, these cost the other kernels nothing
    own.weight.in_halves = std::is_same_v<Weight, WeightInHalves>;
    own.x.data += matrix * stack.x_stride;
    own.weight.data += matrix * stack.weight_stride;
    own.scales = own.scales.from(int64_t{matrix} * schedule.down * tile_rows);
    if (own.small_in_feature) own.small_in_feature += matrix * operands.out;
    return own;
  }
};

// Calls `step(work, column)` for each step of each of this block's work items.
template <class Step>
__device__ __forceinline__ void for_each_step(const Schedule& schedule, Step step) {
  for (int item = blockIdx.x; item < schedule.work_items(); item += gridDim.x) {
    const Work work = schedule[item];
#pragma unroll 1
    for (int i = work.first_step; i < work.first_step + work.steps; ++i) step(work, i * kDepth);
  }
}

template <class L, class Weight>
__device__ __forceinline__ void produce_weight(const Arguments<Weight>& args, typename L::WeightPipeline pipeline) {
  for_each_step(args.schedule, [&](const Work& work, int column) {
    pipeline.wait_empty();
    args.weight.fetch(pipeline.buffer(), args.stack.weight_stride ? work.matrix : 0, work.feature, column,
                      pipeline.full());
    pipeline.advance();
  });
}

template <int kRows, class L, class Weight>
__device__ __forceinline__ void produce_x(const Arguments<Weight>& args, typename L::XPipeline pipeline) {
  const int rank = blockIdx.x % 2;
  ptx::prefetch_tensor_map(args.x_hi), ptx::prefetch_tensor_map(args.x_lo);
  wait_for_prior_grid();
  for_each_step(args.schedule, [&](const Work& work, int column) {
    const int top = work.matrix * int(args.operands.batch) + work.row;
    for (int row = 0; row < kRows; row += L::kStageRows) {
      pipeline.wait_empty();
      pipeline.full().arrive_expecting(2 * L::kHalfBytes);
      if (args.schedule.cluster == 2) {
        ptx::tma_load_multicast(pipeline.buffer() + rank * L::kHalfBytes, rank ? args.x_lo : args.x_hi, column,
                                top + row, pipeline.full());
      } else {
        ptx::tma_load(pipeline.buffer(), args.x_hi, column, top + row, pipeline.full());
        ptx::tma_load(pipeline.buffer() + L::kHalfBytes, args.x_lo, column, top + row, pipeline.full());
      }
      pipeline.advance();
    }
  });
}

template <int kRows, class Epilogue, class Weight, class Loop>
__device__ __forceinline__ void consume(const Arguments<Weight>& args, const Epilogue& epilogue, Loop loop,
                                        Staging staging) {
  loop.begin();
  for (int item = blockIdx.x; item < args.schedule.work_items(); item += gridDim.x) {
    Fragment<kRows> f{};
    loop.accumulate(f, args.schedule[item].steps);
    wait_for_prior_grid();  // for the row scales and the counters
    const Work work = args.schedule[opaque(item, 0)];
    const int matrix = std::is_same_v<Epilogue, Identity> ? work.matrix : 0;  // no other epilogue is batched
    const Operands a = args.operands_of(matrix);
    const auto finish_sums = [&] { return finish_z(f, a, args.fallback_of(matrix, kRows), args.workspace, work); };
    if constexpr (kIsWholeBatch<Epilogue>) {
      apply_whole_batch(f, a, epilogue, args.exchange, work, finish_sums);
    } else if constexpr (Epilogue::kStatistics) {
      if (apply_in_place(f, a, epilogue, work, finish_sums)) store_with_statistics(f, a, epilogue.partials, work);
    } else if constexpr (Epilogue::kGate != Gate::kNone) {
      if (finish_sums()) apply_gate(f, a, epilogue, work, staging);
    } else if (finish_sums()) {
      if constexpr (kCanSwap<kRows, Epilogue>)
        if (args.schedule.swapped) {
          apply_swapped(f, a, args.swapped_bias, epilogue, work, staging);
          continue;
        }
      if constexpr (kIsStaged<Epilogue>)
        apply_staged(f, a, epilogue, work, staging);
      else
        apply_in_registers(f, a, epilogue, work);
    }
  }
  loop.end();
}

template <int kRows, class Epilogue, class Weight>
__global__ __launch_bounds__(kThreads, 1) void split_gemm(const __grid_constant__ Arguments<Weight> args,
                                                          const __grid_constant__ Epilogue epilogue) {
  using L = LayoutFor<kRows, Epilogue>;
  extern __shared__ __align__(1024) char memory[];
  const uint32_t base = __cvta_generic_to_shared(memory), barriers = base + L::kBarriersAt;
  const typename L::WeightPipeline weight{base, barriers};
  const typename L::XPipeline x{base + weight.kBytes, barriers + weight.kBarrierBytes};
  if (threadIdx.x == 0) {
    weight.init(kConsumerWarps), x.init(kConsumerWarps * args.schedule.cluster);
    ptx::fence_barrier_init();
  }
  ptx::sync_cluster();
  if constexpr (Epilogue::kStatistics && !kIsWholeBatch<Epilogue>) let_next_grid_start();  // it merges the statistics

  if (opaque(threadIdx.x / 128, 0) == 2) {
    ptx::shrink_registers<24>();
    if (threadIdx.x == 32 * kConsumerWarps) produce_weight<L>(args, weight);
    if (threadIdx.x == 32 * (kConsumerWarps + 1)) produce_x<kRows, L>(args, x);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<240>();
    const MainLoop<kRows, L, Weight> loop{args.weight, weight, x, args.schedule.cluster};
    consume<kRows>(args, epilogue, loop, {base + L::kStagingAt});
    ptx::sync_cluster();  // a block must outlive the other's signals to it
  }
}

}  // namespace fuselab::tuned
