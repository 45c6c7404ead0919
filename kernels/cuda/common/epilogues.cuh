// What a GEMM does with a finished value of z = x W^T + b before it stores it.
//
// `epilogue.of(feature)` loads that feature's parameters and returns the function to apply to z and its Place. Where
// kStatistics is set and `partials.mean` is not null, the GEMM also writes each feature's statistics over its tile
// there. Where kGathersRows is, it gives the epilogue each finished tile or chunk; see traced/epilogue.h.
#pragma once

#include "cuda/common/batchnorm.cuh"

namespace fuselab {

// The hardware's exp2 and reciprocal, which are good to about 1e-7 of the sigmoid's range. They flush subnormals,
// which saves half the instructions and only matters where the sigmoid is under 1e-38.
__device__ inline float sigmoid(float z) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.f + power));
  return result;
}

struct Identity : EpilogueDefaults {
  static constexpr bool kShort = true;
  __device__ Identity of(int64_t) const { return *this; }
  __device__ float operator()(float z, Place) const { return z; }
};

struct SigmoidResidual : EpilogueDefaults {
  static constexpr bool kShort = true;
  float factor;
  __device__ SigmoidResidual of(int64_t) const { return *this; }
  __device__ float operator()(float z, Place) const { return fmaf(sigmoid(z), factor, z); }
};

// In eval mode this is the whole model. In training mode no tile knows the batch's statistics, so it only scales.
struct ScaleBatchNorm : EpilogueDefaults {
  static constexpr bool kStatistics = true;
  BatchNorm norm;
  Partials partials;

  struct Feature {
    float scale;
    Affine affine;
    __device__ float operator()(float z, Place) const { return affine(z * scale); }
  };
  __device__ Feature of(int64_t feature) const {
    return {norm.scale[feature],
            norm.training ? Affine{0.f, 1.f, 0.f} : FeatureNorm(norm, feature).running_affine(norm)};
  }
};

// A Gemm is made from a Problem, and has `tile_rows` and `launch(problem, epilogue)`. These give it each model.
template <class Gemm>
void fuse_nothing(const Problem& p) {
  Gemm{p}.launch(p, Identity{});
}

template <class Gemm>
void fuse_sigmoid_residual(const Problem& p) {
  Gemm{p}.launch(p, SigmoidResidual{{}, p.factor});
}

template <class Gemm>
void fuse_scale_batchnorm(const Problem& p) {
  const Gemm gemm{p};
  const Partials partials = p.norm.training ? Partials::allocate(p, gemm.tile_rows) : Partials{};
  gemm.launch(p, ScaleBatchNorm{{}, p.norm, partials});
  if (p.norm.training) normalise(p, partials);
}

template <class Gemm>
struct GemmKernels {
  explicit GemmKernels(const char* name) {
    Kernel(name, Model::kLinear, fuse_nothing<Gemm>);
    Kernel(name, Model::kSigmoidResidual, fuse_sigmoid_residual<Gemm>);
    Kernel(name, Model::kScaleBatchNorm, fuse_scale_batchnorm<Gemm>);
  }
};

}  // namespace fuselab
