// Runs a generated epilogue on a GPU: inside a GEMM, or as a pass of its own.
#pragma once

#include "cuda/common/pass.cuh"
#include "cuda/common/second_pass.cuh"
#include "traced/epilogue.h"

namespace fuselab {

template <class Gemm, class Epilogue, class T>
void launch_inside(const ProblemOf<T>& p) {
  const Gemm gemm{p};
  Epilogue epilogue(p);
  if constexpr (Epilogue::kStatistics) epilogue.partials = Partials::allocate(p, gemm.tile_rows);
  gemm.launch(p, epilogue);
  if constexpr (Epilogue::kNormalises)
    launch_second_pass(p, epilogue, epilogue.partials);
  else if constexpr (Epilogue::kStatistics)
    merge_groups(p, epilogue.partials, epilogue.whole_batch());
}

template <class Epilogue, class T>
void launch_pass(const ProblemOf<T>& p) {
  launch_inside<Pass, Epilogue>(p);
}

}  // namespace fuselab
