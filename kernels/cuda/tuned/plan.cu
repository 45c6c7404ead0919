// Connects the choice of a plan to the running process: to its device, and to a config that a test has forced.
#include <stdexcept>

#include "cuda/common/device.cuh"
#include "cuda/tuned/cost_model.h"

namespace fuselab::tuned {
namespace {

thread_local std::optional<Config> forced;

}  // namespace

int sm_count() {
  int device, count;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

Descriptor describe(const Problem& p, EpilogueKind epilogue, OperandLayout weight_layout) {
  Descriptor d{};
  d.m = p.batch;
  d.n = p.out;
  d.k = p.in;
  d.matrices = p.stack.matrices;
  d.operand_type = d.output_type = ElementType::kFloat32;
  d.x_layout = p.x_transposed ? OperandLayout::kTransposed : OperandLayout::kRowMajor;
  d.weight_layout = weight_layout;
  d.epilogue = epilogue;
  d.sm_count = sm_count();
  d.x_aligned = rows_aligned(p.x, p.x_transposed ? p.batch : p.in);
  return d;
}

Plan plan_for(const Descriptor& d) {
  if (!forced) return choose(d);
  const auto plan = plan_with(d, *forced);
  if (!plan) throw std::invalid_argument("the forced config is no candidate for this problem");
  return *plan;
}

void force_config(const Config* config) { forced = config ? std::optional(*config) : std::nullopt; }

}  // namespace fuselab::tuned
