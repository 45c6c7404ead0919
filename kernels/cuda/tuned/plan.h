// A call of the tuned GEMM takes three steps, and this file has the values between them.
//
//   describe   Problem -> Descriptor   plan.cu; the only step that asks the device
//   choose     Descriptor -> Plan      candidates.h and cost_model.h; pure functions in plain C++
//   launch     Problem, Plan           launch.cuh
//
// fuselab/build/plans.py has these enums and structs as well.
#pragma once

#include <cstdint>

#include "cuda/tuned/schedule.h"
#include "problem.h"

namespace fuselab::tuned {

constexpr int kSmallBatch = 128;  // the most rows that the small kernel takes

enum class ElementType { kFloat32, kHalf };  // bf16 and fp16 are planned alike

// A row-major operand has K innermost.
enum class OperandLayout { kRowMajor, kTransposed };

enum class EpilogueKind {
  kElementwise,
  kStatistics,    // it gathers those of rows or of features, for a later kernel
  kNormalising,   // it goes on from each feature's statistics, as BatchNorm does in training mode
  kGate,          // it joins two columns of z, which is the product that is described
  kUnpairedGate,  // the same, with a weight from which TMA cannot bring the two side by side
};

// All that the choice depends on, for y[M, N] = x[M, K] weight[N, K]^T.
struct Descriptor {
  int64_t m, n, k;  // the batch, the features out and the features in
  int matrices;     // of a batched product
  ElementType operand_type, output_type;
  OperandLayout x_layout, weight_layout;
  EpilogueKind epilogue;
  int sm_count;
  bool x_aligned;            // each of its lines in memory starts on a 16-byte boundary
  bool whole_batch_refused;  // the driver has refused this call's launch by that method
};

enum class Method {
  kSmall,       // one launch of plain fp32; see small.cuh
  kTiles,       // the tensor cores multiply; see gemm.cuh, and for half types half/gemm.cuh
  kSwapped,     // the same for y^T = W x^T, so that the weight is split beforehand instead
  kWholeBatch,  // the same as kTiles, with both halves of a normalising epilogue inside; see batchnorm.cuh
};

// What is chosen. The small kernel has no tiles, so its two numbers are 0.
struct Config {
  Method method;
  int tile_rows, k_splits;

  bool operator==(const Config& other) const {
    return method == other.method && tile_rows == other.tile_rows && k_splits == other.k_splits;
  }
};

// The small kernel's grid. A block has `groups` x `shares` warps, and each warp takes `rounds` x 128 columns.
struct SmallGrid {
  int blocks, groups, shares, rounds;
};

// A config, worked out for one descriptor.
struct Plan {
  Config config;
  Schedule schedule;     // unless the method is kSmall
  SmallGrid small_grid;  // if it is
};

// The small kernel reads rows, and has no tiles over which a traced epilogue could gather statistics.
constexpr bool has_small_kernel(EpilogueKind epilogue, OperandLayout weight_layout) {
  return epilogue != EpilogueKind::kStatistics && weight_layout == OperandLayout::kRowMajor;
}

// Whether the GEMM leaves it to a second kernel to normalise y, or to join a gate's sides.
constexpr bool needs_second_pass(const Descriptor& d, Method method) {
  switch (d.epilogue) {
    case EpilogueKind::kNormalising:
      return method == Method::kTiles;
    case EpilogueKind::kGate:
      return method == Method::kSwapped;
    case EpilogueKind::kUnpairedGate:
      return method != Method::kSmall;
    default:
      return false;
  }
}

FUSELAB_EXPORT int sm_count();  // of the current device

// Describes an fp32 problem on the current device, for a kernel that was compiled for that epilogue and layout.
FUSELAB_EXPORT Descriptor describe(const Problem& p, EpilogueKind epilogue, OperandLayout weight_layout);

// Returns the plan that the cost model chooses, or that of the config that this thread has forced.
// Throws std::invalid_argument if the forced config is no candidate for the descriptor.
FUSELAB_EXPORT Plan plan_for(const Descriptor& d);

// Makes this thread's calls take that config from now on, or with null gives the choice back to the cost model.
extern "C" FUSELAB_EXPORT void force_config(const Config* config);

}  // namespace fuselab::tuned
