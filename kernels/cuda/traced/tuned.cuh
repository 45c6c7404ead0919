// The tuned GEMM as a generated epilogue takes it.
#pragma once

#include "cuda/traced/launch.cuh"
#include "cuda/tuned/launch.cuh"

namespace fuselab {

template <class Epilogue>
using TunedGemm = tuned::PlannedGemm<Epilogue, tuned::RowMajorWeight>;

template <class Epilogue>
using TransposedGemm = tuned::PlannedGemm<Epilogue, tuned::TransposedWeight>;

// Runs an epilogue inside a GEMM that must know its type, as these two do to choose their plan.
template <template <class> class Gemm, class Epilogue>
void launch_inside(const Problem& p) {
  Gemm<Epilogue>::launch(p, Epilogue(p));
}

}  // namespace fuselab
