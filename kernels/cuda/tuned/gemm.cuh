// An fp32-accurate GEMM on Hopper's fp16 tensor cores: x W^T = hi hi + hi lo + lo hi, with the halves of split.cuh.
// The method is Ootomo and Yokota's error-corrected GEMM (arXiv 2203.03341); docs/tuned.md says what is added here.
//
// x is split beforehand. The tile is computed transposed, which makes the weight wgmma's register operand: it is
// split on its way from shared memory, with a scale for each feature and step, and never copied. Tensor cores
// truncate as they accumulate, so they sum one step of 64 columns, and ordinary rounding adds the steps up.
//
// The kernel is persistent and warp-specialised: one block per SM loops over the tiles of schedule.cuh.
//   warps 0-7   two consumer warpgroups, 64 features each. One multiplies while the other splits and adds.
//   warp 8      a producer: one thread loads the weight by TMA.
//   warp 9      a producer for x. In a cluster of two, one block multicasts hi and the other lo.
// Each operand has a pipeline of stages. A stage's `full` mbarrier is signalled by the arriving bytes; its `empty`
// mbarrier by every consumer warp that reads it, which for x includes those of the other block.
#pragma once

#include <type_traits>

#include "cuda/tuned/epilogue.cuh"
#include "cuda/tuned/staged_epilogue.cuh"
#include "cuda/tuned/weight.cuh"

namespace fuselab::tuned {

constexpr int kThreads = 384;

// BatchNorm's statistics are gathered from the accumulators, and a hand-written epilogue is short.
template <class Epilogue>
constexpr bool kIsStaged = std::is_base_of_v<Generated, Epilogue> && !Epilogue::kStatistics;

template <int kStages, int kStageBytes>
struct Pipeline {
  static constexpr int kBytes = kStages * kStageBytes, kBarrierBytes = 16 * kStages;
  uint32_t buffers, barriers;
  int stage = 0, parity = 0;

  __device__ uint32_t buffer() const { return buffers + stage * kStageBytes; }
  __device__ ptx::Barrier full() const { return {barriers + 16 * stage}; }
  __device__ ptx::Barrier empty() const { return {barriers + 16 * stage + 8}; }
  __device__ void wait_full() const { full().wait(parity); }
  __device__ void wait_empty() const { empty().wait(parity ^ 1); }
  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  __device__ void init(int readers) const {
    for (Pipeline pipeline = *this; pipeline.parity == 0; pipeline.advance())
      pipeline.full().init(1), pipeline.empty().init(readers);
  }
};

// A tile of 256 rows is multiplied in two parts, so that each split of the weight serves twice.
template <int kRows, bool kStaged>
struct Layout {
  static constexpr int kMmaRows = at_most(kRows, 128), kParts = kRows / kMmaRows, kHalfBytes = kMmaRows * kRowBytes;
  using WeightPipeline = Pipeline<kRows == 256   ? 2
                                  : kRows == 128 ? 3
                                  : kRows == 64  ? 4
                                                 : 5,
                                  RowMajorWeight::kStageBytes>;
  using XPipeline = Pipeline<kRows == 256 ? 4 : kRows == 128 ? 3 : 5 - kStaged, 2 * kHalfBytes>;  // hi, then lo
  static constexpr int kStagingAt = WeightPipeline::kBytes + XPipeline::kBytes;
  static constexpr int kBarriersAt = kStagingAt + kStaged * Staging::kBytes;
  static constexpr int kBytes = kBarriersAt + WeightPipeline::kBarrierBytes + XPipeline::kBarrierBytes;
  static_assert(kBytes <= 227 * 1024, "a block has 227 KiB of shared memory");
};

template <class Weight>
struct Arguments {
  Weight weight;
  CUtensorMap x_hi, x_lo;
  Operands operands;
  Fallback fallback;
  Schedule schedule;
  SplitKWorkspace workspace;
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
    args.weight.fetch(pipeline.buffer(), work.feature, column, pipeline.full());
    pipeline.advance();
  });
}

template <class L, class Weight>
__device__ __forceinline__ void produce_x(const Arguments<Weight>& args, typename L::XPipeline pipeline) {
  const int rank = blockIdx.x % 2;
  ptx::prefetch_tensor_map(args.x_hi), ptx::prefetch_tensor_map(args.x_lo);
  wait_for_prior_grid();
  for_each_step(args.schedule, [&](const Work& work, int column) {
    for (int part = 0, row = work.row; part < L::kParts; ++part, row += L::kMmaRows) {
      pipeline.wait_empty();
      pipeline.full().arrive_expecting(2 * L::kHalfBytes);
      if (args.schedule.cluster == 2) {
        ptx::tma_load_multicast(pipeline.buffer() + rank * L::kHalfBytes, rank ? args.x_lo : args.x_hi, column, row,
                                pipeline.full());
      } else {
        ptx::tma_load(pipeline.buffer(), args.x_hi, column, row, pipeline.full());
        ptx::tma_load(pipeline.buffer() + L::kHalfBytes, args.x_lo, column, row, pipeline.full());
      }
      pipeline.advance();
    }
  });
}

// Starts d = w x^T for one step. The small products go first: added to a large sum, they would be truncated.
template <class L>
__device__ __forceinline__ void multiply(float (&d)[L::kMmaRows / 2], const SplitWeight& w, uint32_t x) {
  const uint32_t x_hi = ptx::descriptor_of(x), x_lo = x_hi + L::kHalfBytes / 16;
  ptx::wgmma_fence();
  ptx::wgmma<false>(d, w.lo[0], x_hi);
#pragma unroll
  for (int j = 1; j < 4; ++j) ptx::wgmma<true>(d, w.lo[j], x_hi + 2 * j);
#pragma unroll
  for (int j = 0; j < 4; ++j) ptx::wgmma<true>(d, w.hi[j], x_lo + 2 * j);
#pragma unroll
  for (int j = 0; j < 4; ++j) ptx::wgmma<true>(d, w.hi[j], x_hi + 2 * j);
  ptx::wgmma_commit();
}

// Hides where a value came from. The compiler would otherwise work `places` out again in every step,
// and hold a work item's coordinates in registers that the main loop cannot spare.
template <class T>
__device__ T opaque(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// Ping-pong: a warpgroup has the tensor cores for both parts of a step, while the other splits its next weights.
// Left to themselves the two take the parts by turns, and then both split at once.
template <bool kUsed>
struct PingPong {
  int group = kUsed ? opaque(threadIdx.x / 128, 0) : 0;

  __device__ void wait() const {
    if (kUsed) ptx::wait_at(1 + group);
  }
  __device__ void pass() const {
    if (kUsed) ptx::arrive_at(2 - group);
  }
};

template <int kRows, class L, class Epilogue, class Weight>
__device__ __forceinline__ void consume(const Arguments<Weight>& args, const Epilogue& epilogue,
                                        typename L::WeightPipeline weight, typename L::XPipeline x, Staging staging) {
  constexpr int kCount = L::kMmaRows / 2;
  const int lane = threadIdx.x % 32, feature = Fragment<kRows>::first_feature(threadIdx.x);
  const uint32_t places[] = {opaque(args.weight.place_of(feature, 0), lane),
                             opaque(args.weight.place_of(feature, 1), lane)};
  const PingPong<L::kParts == 2> turn;
  if (turn.group == 1) turn.pass();
  for (int item = blockIdx.x; item < args.schedule.work_items(); item += gridDim.x) {
    Fragment<kRows> f{};
#pragma unroll 1
    for (int steps = args.schedule[item].steps; steps > 0; --steps) {
      float4 quads[2][4];
      weight.wait_full();
      args.weight.read(weight.buffer(), places, quads);
      const float largest[] = {SplitWeight::largest_in(quads[0]), SplitWeight::largest_in(quads[1])};
      __syncwarp();
      if (lane == 0) weight.empty().arrive();
      weight.advance();
      const SplitWeight w(quads, largest);
      for (int side = 0; side < 2; ++side) f.largest_weight[side] = fmaxf(f.largest_weight[side], largest[side]);

#pragma unroll
      for (int first = 0; first < f.kCount; first += kCount) {
        float d[kCount];
        x.wait_full();
        if (first == 0) turn.wait();
        multiply<L>(d, w, x.buffer());
        if (first + kCount == f.kCount) turn.pass();
        ptx::wgmma_wait(d);
        if (lane < args.schedule.cluster) x.empty().arrive_in_block(lane);
        x.advance();
#pragma unroll
        for (int i = 0; i < kCount; ++i) f.value[first + i] = fmaf(d[i], w.down[f.side_of(i)], f.value[first + i]);
      }
    }
    wait_for_prior_grid();  // for the row scales and the counters
    const Work work = args.schedule[opaque(item, 0)];
    const auto finish_sums = [&] { return finish_z(f, args.operands, args.fallback, args.workspace, work); };
    if constexpr (!kIsStaged<Epilogue>)
      apply_in_registers(f, args.operands, epilogue, work, finish_sums);
    else if (finish_sums())
      apply_staged(f, args.operands, epilogue, work, staging);
  }
  if (turn.group == 0) turn.wait();  // for the other's last pass
}

template <int kRows, class Epilogue, class Weight>
__global__ __launch_bounds__(kThreads, 1) void split_gemm(const __grid_constant__ Arguments<Weight> args,
                                                          const __grid_constant__ Epilogue epilogue) {
  using L = Layout<kRows, kIsStaged<Epilogue>>;
  extern __shared__ __align__(1024) char memory[];
  const uint32_t base = __cvta_generic_to_shared(memory), barriers = base + L::kBarriersAt;
  const typename L::WeightPipeline weight{base, barriers};
  const typename L::XPipeline x{base + weight.kBytes, barriers + weight.kBarrierBytes};
  if (threadIdx.x == 0) {
    weight.init(kConsumerWarps), x.init(kConsumerWarps * args.schedule.cluster);
    ptx::fence_barrier_init();
  }
  ptx::sync_cluster();

  if (opaque(threadIdx.x / 128, 0) == 2) {
    ptx::shrink_registers<24>();
    if (threadIdx.x == 32 * kConsumerWarps) produce_weight<L>(args, weight);
    if (threadIdx.x == 32 * (kConsumerWarps + 1)) produce_x<L>(args, x);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<240>();
    consume<kRows, L>(args, epilogue, weight, x, {base + L::kStagingAt});
    ptx::sync_cluster();  // a block must outlive the other's signals to it
  }
}

}  // namespace fuselab::tuned
