// Launches a plan of the tuned GEMM: splits x, describes the operands to TMA, and starts the plan's kernel.
#pragma once

#include "cuda/common/pass.cuh"
#include "cuda/common/second_pass.cuh"
#include "cuda/tuned/gemm.cuh"
#include "cuda/tuned/plan.h"
#include "cuda/tuned/small.cuh"

namespace fuselab::tuned {

// `p` is the problem that the schedule is for, so with swapped operands the bias comes beside it.
template <int kRows, class Weight, class Epilogue>
cudaError_t launch_tiles(const Problem& p, const Schedule& schedule, Epilogue epilogue,
                         const float* swapped_bias = nullptr) {
  using L = LayoutFor<kRows, Epilogue>;
  const bool splits = schedule.k_splits > 1;
  // Split-K's counters, or else a list for each feature; then any slots for BatchNorm's statistics.
  const int64_t slots_at =
      ceil_div(splits ? ceil_div(schedule.tiles() * kConsumerWarps, 4) : p.stack.matrices * p.out, 8) * 8;
  const int64_t cleared = slots_at + StatisticsExchange::slots_for(schedule);
  const ToClear clear{p.scratch<int4>(cleared), cleared};
  const StatisticsExchange exchange{reinterpret_cast<uint4*>(clear.memory + slots_at), schedule.down};
  SplitKWorkspace workspace{nullptr, reinterpret_cast<int*>(clear.memory), schedule.k_splits};
  if (splits) workspace.sums = p.scratch<float>(schedule.work_items() * SplitKWorkspace::floats_each(kRows));
  const SplitX x = split_x(p, kRows, clear);
  const Fallback fallback{Matrix(p.x, p.batch, p.in, p.x_transposed),
                          Matrix(p.weight, p.out, p.in, p.weight_transposed), x.scales,
                          splits ? nullptr : reinterpret_cast<SmallList*>(clear.memory)};
  const auto map_half = [&](const __half* half) {
    return map_of(half, p.stack.matrices * p.batch, x.pitch, x.pitch, L::kStageRows, kDepth);
  };
  const Arguments<Weight> args{Weight(p), map_half(x.hi), map_half(x.lo), Operands(p),  fallback,
                               schedule,  workspace,      exchange,       swapped_bias, p.stack};

  // A programmatic dependent launch, so that the weight starts to load while x is being split.
  // Blocks that wait for each other need a cooperative one, which has them all resident whatever else the GPU runs.
  cudaLaunchAttribute attributes[] = {dependent_launch_attribute(), {cudaLaunchAttributeClusterDimension}};
  attributes[1].val.clusterDim = {static_cast<unsigned>(schedule.cluster), 1, 1};
  if (schedule.waits()) attributes[1].id = cudaLaunchAttributeCooperative, attributes[1].val.cooperative = 1;
  const cudaLaunchConfig_t config{dim3(schedule.blocks), dim3(kThreads), L::kBytes, stream_of(p), attributes, 2};
  const auto kernel = split_gemm<kRows, Epilogue, Weight>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, L::kBytes);
  return cudaLaunchKernelEx(&config, kernel, args, epilogue);
}

template <class Weight, class Epilogue>
cudaError_t launch_unswapped(const Problem& p, const Schedule& schedule, Epilogue epilogue) {
  switch (schedule.tile_rows) {
    case 32:
      return launch_tiles<32, Weight>(p, schedule, epilogue);
    case 64:
      return launch_tiles<64, Weight>(p, schedule, epilogue);
    case 128:
      return launch_tiles<128, Weight>(p, schedule, epilogue);
    default:
      return launch_tiles<256, Weight>(p, schedule, epilogue);
  }
}

// Computes y^T = W x^T. x takes the weight's place, so `X` is RowMajorWeight or TransposedWeight, as x lies.
template <class X, class Epilogue>
void launch_swapped(const Problem& p, const Schedule& schedule, Epilogue epilogue) {
  Problem swapped = p;
  std::swap(swapped.batch, swapped.out);
  std::swap(swapped.x, swapped.weight);
  std::swap(swapped.x_transposed, swapped.weight_transposed);
  std::swap(swapped.stack.x_stride, swapped.stack.weight_stride);
  swapped.bias = nullptr;
  const auto launch =
      schedule.tile_rows == 256 ? launch_tiles<256, X, Epilogue> : launch_tiles<kShortestSwapped, X, Epilogue>;
  launch(swapped, schedule, epilogue, p.bias);
}

// The kind of any epilogue but a gate, whose kind depends on the weight.
template <class Epilogue>
constexpr EpilogueKind kKindOf = Epilogue::kNormalises                             ? EpilogueKind::kNormalising
                                 : Epilogue::kStatistics || Epilogue::kGathersRows ? EpilogueKind::kStatistics
                                                                                   : EpilogueKind::kElementwise;

template <class Weight>
constexpr OperandLayout kLayoutOf =
    std::is_same_v<Weight, TransposedWeight> ? OperandLayout::kTransposed : OperandLayout::kRowMajor;

// Launches a plan's GEMM, without any second pass.
// It compiles only the kernels that candidates.h offers to this epilogue and this layout of the weight.
template <class Weight, class Epilogue>
void launch_plan(const Problem& p, const Plan& plan, Epilogue epilogue) {
  if constexpr (has_small_kernel(kKindOf<Epilogue>, kLayoutOf<Weight>))
    if (plan.config.method == Method::kSmall) return launch_small(p, plan.small_grid, epilogue);
  if constexpr (kCanSwap<256, Epilogue>)
    if (plan.config.method == Method::kSwapped) {
      // A transposed x is swapped only with a transposed weight.
      const auto launch = p.x_transposed ? launch_swapped<Weight, Epilogue> : launch_swapped<RowMajorWeight, Epilogue>;
      return launch(p, plan.schedule, epilogue);
    }
  launch_unswapped<Weight>(p, plan.schedule, epilogue);
}

// Launches both halves of an epilogue that normalises. Returns false if the driver refuses, which changes neither y nor
// the buffers. It refuses where the process may use only some of the SMs, as under MPS or in a green context.
template <class Weight, class Epilogue>
bool launch_whole_batch(const Problem& p, const Schedule& schedule, const Epilogue& epilogue) {
  if (launch_unswapped<Weight>(p, schedule, WholeBatch<Epilogue>{epilogue}) == cudaSuccess) return true;
  cudaGetLastError();  // clears the refusal
  return false;
}

// Plans and launches an epilogue that normalises.
template <class Weight, class Epilogue>
void launch_normalising(const Problem& p, Epilogue epilogue) {
  Descriptor descriptor = describe(p, kKindOf<Epilogue>, kLayoutOf<Weight>);
  Plan plan = plan_for(descriptor);
  if (plan.config.method == Method::kWholeBatch) {
    if (launch_whole_batch<Weight>(p, plan.schedule, epilogue)) return;
    descriptor.whole_batch_refused = true;
    plan = plan_for(descriptor);
  }
  if (!needs_second_pass(descriptor, plan.config.method)) return launch_plan<Weight>(p, plan, epilogue);
  epilogue.partials = Partials::allocate(p, plan.config.tile_rows);
  launch_plan<Weight>(p, plan, epilogue);
  launch_second_pass(p, epilogue, epilogue.partials);
}

// Launch a plan for the plain product. They are the library's, so that a gate need not compile them again.
FUSELAB_EXPORT void launch_linear(const Problem& p, const Plan& plan);
FUSELAB_EXPORT void launch_linear_transposed(const Problem& p, const Plan& plan);

// Plans and launches a gate. Interleaved sides are paired in any layout, and halves if they are aligned rows.
template <class Weight, class Epilogue>
void launch_gate(const Problem& p, Epilogue epilogue) {
  constexpr bool kHalves = Epilogue::kGate == Gate::kHalves, kRowMajor = std::is_same_v<Weight, RowMajorWeight>;
  const bool is_paired = !kHalves || (kRowMajor && rows_aligned(p.weight, p.in));
  Problem wide = p;
  wide.out = 2 * p.out;
  const EpilogueKind kind = is_paired ? EpilogueKind::kGate : EpilogueKind::kUnpairedGate;
  const Descriptor descriptor = describe(wide, kind, kLayoutOf<Weight>);
  const Plan plan = plan_for(descriptor);
  if (needs_second_pass(descriptor, plan.config.method)) {
    wide.y = p.scratch<float>(wide.batch * wide.out);
    (kRowMajor ? launch_linear : launch_linear_transposed)(wide, plan);
    Problem pass = p;
    pass.x = wide.y;
    Pass{pass}.launch(pass, epilogue);
  } else if constexpr (!kHalves) {
    launch_plan<Weight>(wide, plan, epilogue);
  } else if constexpr (kRowMajor) {
    launch_plan<WeightInHalves>(wide, plan, epilogue);
  }
}

// The three steps of a call, and whatever must follow the GEMM to finish the epilogue.
template <class Epilogue, class Weight = RowMajorWeight>
struct PlannedGemm {
  static void launch(const Problem& p, Epilogue epilogue) {
    if constexpr (Epilogue::kGate != Gate::kNone) {
      launch_gate<Weight>(p, epilogue);
    } else if constexpr (Epilogue::kNormalises) {
      launch_normalising<Weight>(p, epilogue);
    } else {
      const Plan plan = plan_for(describe(p, kKindOf<Epilogue>, kLayoutOf<Weight>));
      if constexpr (Epilogue::kStatistics) epilogue.partials = Partials::allocate(p, plan.config.tile_rows);
      launch_plan<Weight>(p, plan, epilogue);
      if constexpr (Epilogue::kStatistics) merge_groups(p, epilogue.partials, epilogue.whole_batch());
    }
  }
};

}  // namespace fuselab::tuned
