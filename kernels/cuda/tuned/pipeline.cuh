// The GEMM's shared memory: a pipeline of stages for each operand, and the epilogue's staging.
//
// A stage's `full` mbarrier is signalled by the arriving bytes; its `empty` mbarrier by every consumer warp that reads
// it, which for x in a cluster includes those of the other block.
#pragma once

#include "cuda/tuned/staged_epilogue.cuh"
#include "cuda/tuned/weight.cuh"

namespace fuselab::tuned {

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
  __device__ void init(int readers, int writers = 1) const {
    for (Pipeline pipeline = *this; pipeline.parity == 0; pipeline.advance())
      pipeline.full().init(writers), pipeline.empty().init(readers);
  }
};

// A step of a tile of 256 rows takes two stages of x, so that each split of the weight serves twice.
template <int kRows, bool kStaged>
struct Layout {
  static constexpr int kStageRows = at_most(kRows, 128), kHalfBytes = kStageRows * kRowBytes;
  static constexpr int kWeightStages = kRows == 256 ? 2 : kRows == 128 ? 3 : kRows == 64 ? 4 : 5;
  static constexpr int kXStages = kRows == 256 ? 4 : kRows == 128 ? 3 : 5 - kStaged;
  using WeightPipeline = Pipeline<kWeightStages, RowMajorWeight::kStageBytes>;
  using XPipeline = Pipeline<kXStages, 2 * kHalfBytes>;  // hi, then lo
  static constexpr int kStagingAt = WeightPipeline::kBytes + XPipeline::kBytes;
  static constexpr int kBarriersAt = kStagingAt + kStaged * Staging::kBytes;
  static constexpr int kBytes = kBarriersAt + WeightPipeline::kBarrierBytes + XPipeline::kBarrierBytes;
  static_assert(kBytes <= 227 * 1024, "a block has 227 KiB of shared memory");
};

}  // namespace fuselab::tuned
