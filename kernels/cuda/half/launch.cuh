// Launches the tuned GEMM for half types: asks for a plan, describes the operands to TMA, and starts the kernel.
#pragma once

#include "cuda/half/gemm.cuh"
#include "cuda/tuned/plan.h"

namespace fuselab::halves {

template <class T>
__global__ void copy_lines(const T* from, T* to, int64_t length, int64_t pitch, int64_t count) {
  const int64_t i = thread_index();
  if (i < count) to[i / length * pitch + i % length] = from[i];
}

// Describes an operand with that many rows. TMA needs its lines to start on 16-byte boundaries, or else gets a copy.
template <class T>
Fetched fetched(const ProblemOf<T>& p, const T* matrix, int64_t rows, bool transposed) {
  const int64_t lines = transposed ? p.in : rows, length = transposed ? rows : p.in;
  const int64_t pitch = ceil_div(length, kVector) * kVector;
  if (!rows_aligned<kVector>(matrix, length)) {
    T* copy = p.template scratch<T>(lines * pitch);
    copy_lines<<<ceil_div(lines * length, 256), 256, 0, stream_of(p)>>>(matrix, copy, length, pitch, lines * length);
    matrix = copy;
  }
  return {tuned::map_of(matrix, lines, length, pitch, Panel::kSide, Panel::kSide), transposed};
}

template <int kRows, bool kWeightTransposed, class T, class Epilogue>
void launch_tiles(const ProblemOf<T>& p, const Schedule& schedule, const Epilogue& epilogue) {
  const Arguments<T> args{fetched(p, p.x, p.batch, p.x_transposed),
                          fetched(p, p.weight, sides_of(Epilogue::kGate) * p.out, kWeightTransposed), OperandsOf<T>(p),
                          schedule, rows_aligned<kVector>(p.y, p.out) && epilogue.has_aligned_tensors()};
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(schedule.cluster), 1, 1};
  constexpr int kBytes = Layout<kRows>::kBytes;
  const cudaLaunchConfig_t config{dim3(schedule.blocks), dim3(kThreads), kBytes, stream_of(p), &cluster, 1};
  const auto kernel = half_gemm<kRows, kWeightTransposed, T, Epilogue>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  cudaLaunchKernelEx(&config, kernel, args, epilogue);
}

template <bool kWeightTransposed, class T, class Epilogue>
void launch_schedule(const ProblemOf<T>& p, const Schedule& schedule, const Epilogue& epilogue) {
  switch (schedule.tile_rows) {
    case 64:
      return launch_tiles<64, kWeightTransposed>(p, schedule, epilogue);
    case 128:
      return launch_tiles<128, kWeightTransposed>(p, schedule, epilogue);
    case 192:
      return launch_tiles<192, kWeightTransposed>(p, schedule, epilogue);
    default:
      return launch_tiles<256, kWeightTransposed>(p, schedule, epilogue);
  }
}

// Describes the product that gives z, which has that many columns.
template <class T>
tuned::Descriptor describe(const ProblemOf<T>& p, int64_t columns) {
  using tuned::OperandLayout;
  tuned::Descriptor d{};
  d.m = p.batch;
  d.n = columns;
  d.k = p.in;
  d.matrices = 1;
  d.operand_type = d.output_type = tuned::ElementType::kHalf;
  d.x_layout = p.x_transposed ? OperandLayout::kTransposed : OperandLayout::kRowMajor;
  d.weight_layout = p.weight_transposed ? OperandLayout::kTransposed : OperandLayout::kRowMajor;
  d.sm_count = tuned::sm_count();
  return d;
}

// A Gemm in the sense of common/epilogues.cuh. TMA must find both sides of a gate in a transposed weight on 16-byte
// boundaries, which `reads_transposed` in fuselab/compiler/launch.py sees to.
template <bool kWeightTransposed>
struct Gemm {
  static constexpr int tile_rows = Strip::kRows;  // over which statistics are gathered
  explicit Gemm(const Call&) {}

  template <class T, class Epilogue>
  void launch(const ProblemOf<T>& p, const Epilogue& epilogue) const {
    const tuned::Plan plan = tuned::plan_for(describe(p, sides_of(Epilogue::kGate) * p.out));
    launch_schedule<kWeightTransposed>(p, plan.schedule, epilogue);
  }
};

}  // namespace fuselab::halves
