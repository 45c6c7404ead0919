// The tuned GEMM as a generated epilogue takes it.
#pragma once

#include "cuda/half/launch.cuh"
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

// The same in a half type, which has a kernel of its own.
template <template <class> class Gemm, class Epilogue, class Half>
void launch_inside(const ProblemOf<Half>& p) {
  constexpr bool kWeightTransposed = std::is_same_v<Gemm<Epilogue>, TransposedGemm<Epilogue>>;
  launch_inside<halves::Gemm<kWeightTransposed>, Epilogue>(p);
}

}  // namespace fuselab
