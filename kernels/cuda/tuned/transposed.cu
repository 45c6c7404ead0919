// The Linear layer with a weight that lies transposed in memory: the two products of the backward pass.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

void launch_linear_transposed(const Problem& p, const Plan& plan) {
  launch_plan<TransposedWeight>(p, plan, Identity{});
}

static const Kernel kernel("tuned", Model::kTransposedWeight,
                           [](const Problem& p) { PlannedGemm<Identity, TransposedWeight>::launch(p, {}); });

}  // namespace fuselab::tuned
