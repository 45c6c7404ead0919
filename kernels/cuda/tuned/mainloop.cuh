// A consumer warpgroup's main loop. In each step of 64 columns it splits its weights, has the tensor cores multiply
// them with x, and adds the products to its accumulators.
//
// Reading shared memory is slow while wgmma runs, so the next step's weights are requested before this step has ended.
// A tile of 256 rows is multiplied in chunks of 64, which are double-buffered: one is added while the next is
// multiplied. There the two warpgroups also take turns, and together they leave the tensor cores almost no gap.
// That loop fills the registers. tests/build/test_disassembly.py fails if a change makes it spill.
#pragma once

#include "cuda/tuned/pipeline.cuh"

namespace fuselab::tuned {

// Hides where a value came from. The compiler would otherwise work `places` out again in every step,
// and hold a work item's coordinates in registers that the main loop cannot spare.
template <class T>
__device__ T opaque(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// Ping-pong: a warpgroup has the tensor cores for a whole step, while the other splits its next weights.
// Left to themselves the two take the chunks by turns, and then both split at once.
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

template <int kRows, class L, class Weight>
struct MainLoop {
  static constexpr int kChunkRows = kRows == 256 ? 64 : kRows, kChunks = kRows / kChunkRows, kCount = kChunkRows / 2;
  const Weight& weight;
  typename L::WeightPipeline weight_stages;
  typename L::XPipeline x_stages;
  const int cluster, lane = threadIdx.x % 32, feature = Fragment<kRows>::first_feature(threadIdx.x);
  const uint32_t places[2] = {opaque(weight.place_of(feature, 0), lane), opaque(weight.place_of(feature, 1), lane)};
  const PingPong<(kChunks > 1)> turn{};

  __device__ void begin() const {
    if (turn.group == 1) turn.pass();
  }
  __device__ void end() const {
    if (turn.group == 0) turn.wait();  // for the other's last pass
  }

  __device__ __forceinline__ void read_weights(float4 (&quads)[2][4]) const {
    weight_stages.wait_full();
    weight.read(weight_stages.buffer(), places, quads);
  }

  __device__ __forceinline__ SplitWeight split(const float4 (&quads)[2][4], Fragment<kRows>& f) {
    const float largest[] = {SplitWeight::largest_in(quads[0]), SplitWeight::largest_in(quads[1])};
    __syncwarp();
    if (lane == 0) weight_stages.empty().arrive();
    weight_stages.advance();
    for (int side = 0; side < 2; ++side) f.largest_weight[side] = fmaxf(f.largest_weight[side], largest[side]);
    return {quads, largest};
  }

  // Starts d = w x^T for one chunk. The small products go first: added to a large sum, they would be truncated.
  __device__ __forceinline__ static void multiply(float (&d)[kCount], const SplitWeight& w, uint32_t x,
                                                  ptx::Output first) {
    const uint32_t x_hi = ptx::descriptor_of(x), x_lo = x_hi + L::kHalfBytes / 16;
    ptx::wgmma_fence();
    ptx::wgmma(d, w.lo[0], x_hi, first);
#pragma unroll
    for (int j = 1; j < 4; ++j) ptx::wgmma(d, w.lo[j], x_hi + 2 * j);
#pragma unroll
    for (int j = 0; j < 4; ++j) ptx::wgmma(d, w.hi[j], x_lo + 2 * j);
#pragma unroll
    for (int j = 0; j < 4; ++j) ptx::wgmma(d, w.hi[j], x_hi + 2 * j);
    ptx::wgmma_commit();
  }

  // Waits for a chunk's products, which `kLater` chunks follow. If it is the last in its stage of x, that is released.
  template <int kLater>
  __device__ __forceinline__ void add(Fragment<kRows>& f, int chunk, float (&d)[kCount], const SplitWeight& w,
                                      ptx::Barrier empty) const {
    ptx::wgmma_wait<kLater>(d);
    if ((chunk + 1) * kChunkRows % L::kStageRows == 0 && lane < cluster) empty.arrive_in_block(lane);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& sum = f.value[chunk * kCount + i];
      sum = fmaf(d[i], w.down[f.side_of(i)], sum);
      asm volatile("" : "+f"(sum));  // before d is written again
    }
  }

  __device__ __forceinline__ void accumulate(Fragment<kRows>& f, int steps) {
    float4 quads[2][4];
    read_weights(quads);
#pragma unroll 1
    while (true) {
      const SplitWeight w = split(quads, f);
      float d[2][kCount];
      ptx::Barrier empty;  // of the stage that the chunk before reads
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int row = chunk * kChunkRows % L::kStageRows;
        if (row == 0) x_stages.wait_full();
        if (chunk == 0) turn.wait();
        if (chunk == kChunks - 1) turn.pass();  // early, since the other takes a while to start
        const auto output = chunk < 2 ? ptx::Output::kNew : ptx::Output::kOverwritten;
        multiply(d[chunk % 2], w, x_stages.buffer() + row * kRowBytes, output);
        if (chunk > 0) add<1>(f, chunk - 1, d[(chunk - 1) % 2], w, empty);
        empty = x_stages.empty();
        if (row + kChunkRows == L::kStageRows) x_stages.advance();
      }
      if (--steps == 0) return add<0>(f, kChunks - 1, d[(kChunks - 1) % 2], w, empty);
      read_weights(quads);
      add<0>(f, kChunks - 1, d[(kChunks - 1) % 2], w, empty);
    }
  }
};

}  // namespace fuselab::tuned
