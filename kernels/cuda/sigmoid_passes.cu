// sigmoid_residual after a GEMM, by the same kernel that runs a traced model's passes.
#include "cuda/common/epilogues.cuh"
#include "cuda/common/pass.cuh"

namespace fuselab {
namespace {

template <class Step>
struct Elementwise : EpilogueDefaults {
  static constexpr bool kComputes = true;
  Step step;
  __device__ auto of(int64_t feature) const { return step.of(feature); }
};

template <class Step>
void pass(Problem p, const float* from, float* to, Step step) {
  p.x = from, p.y = to;
  Pass{p}.launch(p, Elementwise<Step>{{}, step});
}

struct Sigmoid {
  __device__ auto of(int64_t) const {
    return [](float z, Place) { return sigmoid(z); };
  }
};

struct Multiply {
  float factor;
  __device__ auto of(int64_t) const {
    return [*this](float gate, Place) { return gate * factor; };
  }
};

struct Add {
  const float* gate;
  int64_t out;
  __device__ auto of(int64_t feature) const {
    return [*this, feature](float z, Place at) { return z + __ldg(gate + at.row * out + feature); };
  }
};

// As a framework runs it, with one kernel a step: the output crosses the memory bus seven times.
void in_steps(const Problem& p) {
  float* gate = p.scratch<float>(p.batch * p.out);
  pass(p, p.y, gate, Sigmoid{});
  pass(p, gate, gate, Multiply{p.factor});
  pass(p, p.y, p.y, Add{gate, p.out});
}

// Fused, it crosses twice.
void in_one_pass(const Problem& p) { pass(p, p.y, p.y, SigmoidResidual{{}, p.factor}); }

const Kernel kernels[] = {
    {"separate", Model::kSigmoidResidual, in_steps},
    {"fused", Model::kSigmoidResidual, in_one_pass},
};

}  // namespace
}  // namespace fuselab
