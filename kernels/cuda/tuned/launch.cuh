// The host's side of the tuned GEMM: split x, describe the operands to TMA, launch.
#pragma once

#include "cuda/tuned/gemm.cuh"
#include "cuda/tuned/small.cuh"

namespace fuselab::tuned {

template <class Weight = RowMajorWeight>
struct SplitGemm {
  Schedule schedule;
  int tile_rows;
  explicit SplitGemm(const Problem& p) : schedule(choose_schedule(p)), tile_rows(schedule.tile_rows) {}

  template <class Epilogue>
  void launch(const Problem& p, Epilogue epilogue) const {
    switch (tile_rows) {
      case 32:
        return launch_with<32>(p, epilogue);
      case 64:
        return launch_with<64>(p, epilogue);
      case 128:
        return launch_with<128>(p, epilogue);
      case 256:
        return launch_with<256>(p, epilogue);
    }
  }

  template <int kRows, class Epilogue>
  void launch_with(const Problem& p, Epilogue epilogue) const {
    using L = Layout<kRows, kIsStaged<Epilogue>>;
    const bool splits = schedule.k_splits > 1;
    // Split-K's counters, or else a list for each feature.
    const int64_t cleared = splits ? ceil_div(schedule.tiles() * kConsumerWarps, 4) : p.out;
    const ToClear clear{p.scratch<int4>(cleared), cleared};
    SplitKWorkspace workspace{nullptr, reinterpret_cast<int*>(clear.memory), schedule.k_splits};
    if (splits) workspace.sums = p.scratch<float>(schedule.work_items() * SplitKWorkspace::floats_each(kRows));
    const SplitX x = split_x(p, tile_rows, clear);
    const Fallback fallback{Matrix(p.x, p.batch, p.in, p.x_transposed),
                            Matrix(p.weight, p.out, p.in, p.weight_transposed), x.scales,
                            splits ? nullptr : reinterpret_cast<SmallList*>(clear.memory)};
    const auto map_half = [&](const __half* half) {
      return map_of(half, p.batch, x.pitch, x.pitch, L::kMmaRows, kDepth);
    };
    const Arguments<Weight> args{Weight(p), map_half(x.hi), map_half(x.lo), Operands(p), fallback, schedule, workspace};

    // A programmatic dependent launch, so that the weight starts to load while x is being split.
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension}, dependent_launch_attribute()};
    attributes[0].val.clusterDim = {static_cast<unsigned>(schedule.cluster), 1, 1};
    const cudaLaunchConfig_t config{dim3(schedule.blocks), dim3(kThreads), L::kBytes, stream_of(p), attributes, 2};
    const auto kernel = split_gemm<kRows, Epilogue, Weight>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, L::kBytes);
    cudaLaunchKernelEx(&config, kernel, args, epilogue);
  }
};

}  // namespace fuselab::tuned
