// An fp32-accurate GEMM on Hopper's fp16 tensor cores: x W^T = hi hi + hi lo + lo hi, with the halves of split.cuh.
//
// x is split beforehand. The tile is computed transposed, which makes the weight wgmma's register operand: it is
// split on its way from shared memory, with a scale for each feature and step, and never copied. Tensor cores
// truncate as they accumulate, so they sum one step of 64 columns, and ordinary rounding adds the steps up.
//
// A block stays on its multiprocessor and works through the schedule.
//   warps 0-7   two consumer warpgroups, 64 features each. One multiplies while the other splits and adds.
//   warp 8      one thread fetches the weight.
//   warp 9      one thread fetches x. In a cluster of two, one block fetches hi and the other lo, for both.
// Each operand has a ring of stages. A stage's `full` barrier is signalled by the arriving bytes; its `empty`
// barrier by every consumer warp that reads it, which for x includes those of the other block.
#pragma once

#include "cuda/tuned/finish.cuh"
#include "cuda/tuned/weight.cuh"

namespace fuselab::tuned {

constexpr int kThreads = 384;

template <int kStages, int kStageBytes>
struct Ring {
  static constexpr int kBytes = kStages * kStageBytes, kBarrierBytes = 16 * kStages;
  uint32_t buffers, barriers;
  int stage = 0, parity = 0;

  __device__ uint32_t buffer() const { return buffers + stage * kStageBytes; }
  __device__ ptx::Barrier full() const { return {barriers + 16 * stage}; }
  __device__ ptx::Barrier empty() const { return {barriers + 16 * stage + 8}; }
  __device__ void await_full() const { full().wait(parity); }
  __device__ void await_empty() const { empty().wait(parity ^ 1); }
  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  __device__ void init(int readers) const {
    for (Ring ring = *this; ring.parity == 0; ring.advance()) ring.full().init(1), ring.empty().init(readers);
  }
};

// A tile of 256 rows is multiplied in two parts, so that each split of the weight serves twice.
template <int kRows>
struct Layout {
  static constexpr int kMmaRows = at_most(kRows, 128), kParts = kRows / kMmaRows, kHalfBytes = kMmaRows * kRowBytes;
  using WeightRing = Ring<kRows == 256 ? 2 : kRows == 128 ? 3 : kRows == 64 ? 4 : 5, WeightSource::kStageBytes>;
  using XRing = Ring<kRows == 256 ? 4 : kRows == 128 ? 3 : 5, 2 * kHalfBytes>;  // hi, then lo
  static constexpr int kBytes = WeightRing::kBytes + XRing::kBytes + WeightRing::kBarrierBytes + XRing::kBarrierBytes;
  static_assert(kBytes <= 227 * 1024, "a block has 227 KiB of shared memory");
};

struct Arguments {
  WeightSource weight;
  CUtensorMap x_hi, x_lo;
  Operands operands;
  const RowScale* scales;
  Schedule schedule;
  Meeting meeting;
};

// Calls `step(work, column)` for each step of each of this block's pieces.
template <class Step>
__device__ __forceinline__ void for_each_step(const Schedule& schedule, Step step) {
  for (int piece = blockIdx.x; piece < schedule.pieces(); piece += gridDim.x) {
    const Work work = schedule[piece];
#pragma unroll 1
    for (int i = work.first_step; i < work.first_step + work.steps; ++i) step(work, i * kDepth);
  }
}

template <class L>
__device__ __forceinline__ void fetch_weight(const Arguments& args, typename L::WeightRing ring) {
  for_each_step(args.schedule, [&](const Work& work, int column) {
    ring.await_empty();
    args.weight.fetch(ring.buffer(), work.feature, column, ring.full());
    ring.advance();
  });
}

template <class L>
__device__ __forceinline__ void fetch_x(const Arguments& args, typename L::XRing ring) {
  const int rank = blockIdx.x % 2;
  ptx::prefetch_map(args.x_hi), ptx::prefetch_map(args.x_lo);
  await_previous();
  for_each_step(args.schedule, [&](const Work& work, int column) {
    for (int part = 0, row = work.row; part < L::kParts; ++part, row += L::kMmaRows) {
      ring.await_empty();
      ring.full().arrive_expecting(2 * L::kHalfBytes);
      if (args.schedule.cluster == 2) {
        ptx::load_box_for_pair(ring.buffer() + rank * L::kHalfBytes, rank ? args.x_lo : args.x_hi, column, row,
                               ring.full());
      } else {
        ptx::load_box(ring.buffer(), args.x_hi, column, row, ring.full());
        ptx::load_box(ring.buffer() + L::kHalfBytes, args.x_lo, column, row, ring.full());
      }
      ring.advance();
    }
  });
}

// d = w x^T for one step. The small products go first, while the sum is too small to truncate them.
template <class L>
__device__ __forceinline__ void multiply(float (&d)[L::kMmaRows / 2], const SplitWeight& w, uint32_t x) {
  const uint32_t x_hi = ptx::operand_at(x), x_lo = x_hi + L::kHalfBytes / 16;
  ptx::begin_mma();
  ptx::mma<false>(d, w.lo[0], x_hi);
#pragma unroll
  for (int j = 1; j < 4; ++j) ptx::mma<true>(d, w.lo[j], x_hi + 2 * j);
#pragma unroll
  for (int j = 0; j < 4; ++j) ptx::mma<true>(d, w.hi[j], x_lo + 2 * j);
#pragma unroll
  for (int j = 0; j < 4; ++j) ptx::mma<true>(d, w.hi[j], x_hi + 2 * j);
  ptx::await_mma(d);
}

// Hides where a value came from. The compiler would otherwise work `places` out again in every step,
// and hold a piece's coordinates in registers that the main loop cannot spare.
template <class T>
__device__ T opaque(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <int kRows, class Epilogue>
__device__ __forceinline__ void consume(const Arguments& args, const Epilogue& epilogue,
                                        typename Layout<kRows>::WeightRing weight, typename Layout<kRows>::XRing x) {
  using L = Layout<kRows>;
  constexpr int kCount = L::kMmaRows / 2;
  const int lane = threadIdx.x % 32, feature = Fragment<kRows>::first_feature(threadIdx.x);
  const uint32_t places[] = {opaque(args.weight.place_of(feature), lane),
                             opaque(args.weight.place_of(feature + 1), lane)};
  for (int piece = blockIdx.x; piece < args.schedule.pieces(); piece += gridDim.x) {
    Fragment<kRows> f{};
#pragma unroll 1
    for (int steps = args.schedule[piece].steps; steps > 0; --steps) {
      float4 quads[2][4];
      weight.await_full();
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
        x.await_full();
        multiply<L>(d, w, x.buffer());
        if (lane < args.schedule.cluster) x.empty().arrive_in_block(lane);
        x.advance();
#pragma unroll
        for (int i = 0; i < kCount; ++i) f.value[first + i] = fmaf(d[i], w.down[f.side_of(i)], f.value[first + i]);
      }
    }
    await_previous();  // for the row scales and the counters
    const Work work = args.schedule[opaque(piece, 0)];
    if constexpr (L::kParts == 1)
      if (args.schedule.slices > 1 && !merge_slices(f, args.meeting, work, args.schedule.slices)) continue;
    finish(f, args.operands, args.scales, epilogue, work);
  }
}

template <int kRows, class Epilogue>
__global__ __launch_bounds__(kThreads, 1) void split_gemm(const __grid_constant__ Arguments args,
                                                          const __grid_constant__ Epilogue epilogue) {
  using L = Layout<kRows>;
  extern __shared__ __align__(1024) char memory[];
  const uint32_t base = __cvta_generic_to_shared(memory), barriers = base + L::WeightRing::kBytes + L::XRing::kBytes;
  const typename L::WeightRing weight{base, barriers};
  const typename L::XRing x{base + weight.kBytes, barriers + weight.kBarrierBytes};
  if (threadIdx.x == 0) {
    weight.init(kConsumerWarps), x.init(kConsumerWarps * args.schedule.cluster);
    ptx::publish_barriers();
  }
  ptx::sync_cluster();

  if (opaque(threadIdx.x / 128, 0) == 2) {
    ptx::shrink_registers<24>();
    if (threadIdx.x == 32 * kConsumerWarps) fetch_weight<L>(args, weight);
    if (threadIdx.x == 32 * (kConsumerWarps + 1)) fetch_x<L>(args, x);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<240>();
    consume<kRows>(args, epilogue, weight, x);
    ptx::sync_cluster();  // a block must outlive the other's signals to it
  }
}

}  // namespace fuselab::tuned
