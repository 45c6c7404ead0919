// The host's side of the tuned GEMM: split x, describe the operands to TMA, launch.
#pragma once

#include "cuda/tuned/gemm.cuh"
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
  if constexpr (std::is_same_v<Epilogue, WholeBatchNorm>)
    epilogue.exchange = {reinterpret_cast<uint4*>(clear.memory + slots_at), schedule.down};
  SplitKWorkspace workspace{nullptr, reinterpret_cast<int*>(clear.memory), schedule.k_splits};
  if (splits) workspace.sums = p.scratch<float>(schedule.work_items() * SplitKWorkspace::floats_each(kRows));
  const SplitX x = split_x(p, kRows, clear);
  const Fallback fallback{Matrix(p.x, p.batch, p.in, p.x_transposed),
                          Matrix(p.weight, p.out, p.in, p.weight_transposed), x.scales,
                          splits ? nullptr : reinterpret_cast<SmallList*>(clear.memory)};
  const auto map_half = [&](const __half* half) {
    return map_of(half, p.stack.matrices * p.batch, x.pitch, x.pitch, L::kStageRows, kDepth);
  };
  const Arguments<Weight> args{Weight(p), map_half(x.hi), map_half(x.lo), Operands(p), fallback,
                               schedule,  workspace,      swapped_bias,   p.stack};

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

// `Weight` is how x lies in memory.
template <class Weight, class Epilogue>
bool launch_swapped_if_faster(const Problem& p, Epilogue epilogue) {
  const auto schedule = choose_swapped_schedule(p);
  if (!schedule) return false;
  const auto launch = schedule->tile_rows == 256 ? launch_tiles<256, Weight, Epilogue>
                                                 : launch_tiles<kShortestSwapped, Weight, Epilogue>;
  launch(swap_operands(p), *schedule, epilogue, p.bias);
  return true;
}

template <class Weight = RowMajorWeight>
struct SplitGemm {
  Schedule schedule;
  int tile_rows;
  explicit SplitGemm(const Schedule& schedule) : schedule(schedule), tile_rows(schedule.tile_rows) {}
  explicit SplitGemm(const Problem& p) : SplitGemm(choose_schedule(p)) {}

  template <class Epilogue>
  void launch(const Problem& p, Epilogue epilogue) const {
    if constexpr (kCanSwap<256, Epilogue>) {
      if (!p.x_transposed && launch_swapped_if_faster<RowMajorWeight>(p, epilogue)) return;
      if constexpr (std::is_same_v<Weight, TransposedWeight>)
        if (p.x_transposed && rows_aligned(p.x, p.batch) && launch_swapped_if_faster<Weight>(p, epilogue)) return;
    }
    launch_unswapped(p, epilogue);
  }

  template <class Epilogue>
  cudaError_t launch_unswapped(const Problem& p, Epilogue epilogue) const {
    switch (tile_rows) {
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
};

}  // namespace fuselab::tuned
