// The shared memory of the GEMM for half types: a pipeline for the operands, and one that hands z to the epilogue.
#pragma once

#include "cuda/tuned/pipeline.cuh"

namespace fuselab::halves {

using tuned::kConsumerWarps;
using tuned::kDepth;
using tuned::kFeatures;
using tuned::Schedule;
using tuned::Work;

constexpr int kValueBytes = 2;
constexpr int kVector = 16 / kValueBytes;  // values in the widest access

// TMA fetches an operand in panels: one step of 64 rows of x, or of 64 of the weight. A panel lies in shared memory as
// its operand does in global memory, in swizzled lines of 128 bytes. wgmma reads it in either layout.
struct Panel {
  static constexpr int kSide = 64, kLineBytes = kSide * kValueBytes, kBytes = kSide * kLineBytes;
  static_assert(kSide == kDepth && kLineBytes == tuned::kRowBytes);

  // The low word of wgmma's descriptor for the panels from that address on, at the 16 columns of its product `j`.
  template <bool kTransposed>
  __device__ static uint32_t descriptor(uint32_t address, int j) {
    constexpr int kToNextProduct = 16 * (kTransposed ? kLineBytes : kValueBytes);
    return ptx::descriptor_of(address, kBytes) + j * kToNextProduct / 16;
  }
};

// z passes to the epilogue in strips: 32 rows of a tile, row-major and in the half type.
struct Strip {
  static constexpr int kRows = 32, kPitch = kFeatures + 8;  // the padding spreads a column over the banks
  static constexpr int kBytes = kRows * kPitch * kValueBytes;
};

constexpr int kEpilogueWarps = 8;

// Each epilogue warp has a stage. Together they hold the tallest tile, so the tensor cores need not wait for them.
using Strips = tuned::Pipeline<kEpilogueWarps, Strip::kBytes>;

// A stage has the weight's two panels, and then x's.
template <int kRows>
struct Layout {
  static constexpr int kWeightPanels = kFeatures / Panel::kSide, kXPanels = kRows / Panel::kSide;
  static constexpr int kXAt = kWeightPanels * Panel::kBytes, kStageBytes = kXAt + kXPanels * Panel::kBytes;
  static constexpr int kRoomForStages = 226 * 1024 - Strips::kBytes;  // a block has 227 KiB
  using Stages = tuned::Pipeline<kRoomForStages / kStageBytes, kStageBytes>;
  static constexpr int kBarriersAt = Stages::kBytes + Strips::kBytes;
  static constexpr int kBytes = kBarriersAt + Stages::kBarrierBytes + Strips::kBarrierBytes;
};

// The column of z at which one of the weight's two panels starts, in a tile that the schedule starts at `feature`.
// For a gate of halves, the panels are the two sides of the same 64 features.
template <Gate kGate>
__device__ int first_column_of(int panel, int feature, int out) {
  return kGate == Gate::kHalves ? feature / 2 + panel * out : feature + panel * Panel::kSide;
}

}  // namespace fuselab::halves
