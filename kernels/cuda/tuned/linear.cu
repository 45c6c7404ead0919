// Instantiates the tuned GEMM for the Linear layer. Each epilogue has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

void launch_linear(const Problem& p, const Plan& plan) { launch_plan<RowMajorWeight>(p, plan, Identity{}); }

static const Kernel kernel("tuned", Model::kLinear, [](const Problem& p) { PlannedGemm<Identity>::launch(p, {}); });

}  // namespace fuselab::tuned
