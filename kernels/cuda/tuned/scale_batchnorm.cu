// Instantiates the tuned GEMM for scale_batchnorm. Each model has a file, so that they compile side by side.
#include "cuda/tuned/launch.cuh"

namespace fuselab::tuned {

static const Kernel kernel("tuned", Model::kScaleBatchNorm, [](const Problem& p) {
  const EpilogueKind kind = p.norm.training ? EpilogueKind::kBatchNormInTraining : EpilogueKind::kBatchNormInEval;
  Descriptor descriptor = describe(p, kind, OperandLayout::kRowMajor);
  Plan plan = plan_for(descriptor);
  if (plan.config.method == Method::kWholeBatch) {
    if (launch_whole_batch(p, plan.schedule)) return;
    descriptor.whole_batch_refused = true;
    plan = plan_for(descriptor);
  }
  if (!needs_second_pass(descriptor, plan.config.method)) return launch_plan(p, plan, ScaleBatchNorm{p.norm});
  const Partials partials = Partials::allocate(p, plan.config.tile_rows);
  launch_plan(p, plan, ScaleBatchNorm{p.norm, partials});
  normalise(p, partials);
});

}  // namespace fuselab::tuned
