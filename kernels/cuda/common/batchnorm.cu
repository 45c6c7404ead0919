#include "cuda/common/second_pass.cuh"

namespace fuselab {
namespace {

__global__ void scale_kernel(Operands a, const float* scale) {
  const Tile tile(a.out, 4, 256);
  const int64_t feature = tile.feature + threadIdx.x;
  if (feature >= a.out) return;
  for (int64_t row = tile.row; row < at_most(tile.row + 4, a.batch); ++row)
    a.y[row * a.out + feature] *= scale[feature];
}

__global__ __launch_bounds__(1024) void merge_kernel(Operands a, Partials in, Partials whole) {
  const int64_t feature = blockIdx.x * 32ll + threadIdx.x;
  let_next_grid_start();
  wait_for_prior_grid();
  const float2 merged =
      merge(a, in, at_most(feature, a.out - 1), threadIdx.y, 32, [](float share) { return column_sum<32>(share); });
  if (threadIdx.y == 0 && feature < a.out) whole.mean[feature] = merged.x, whole.m2[feature] = merged.y;
}

// The second half of scale_batchnorm. In eval mode it takes the buffers for the statistics.
struct ScaleAndNormalise {
  BatchNorm norm;
  const float* pending_scale;
  int64_t batch;

  struct Factors {
    float scale;
    Affine affine;
  };
  __device__ auto factors_of(int64_t feature) const {
    const FeatureNorm mine(norm, feature);
    const float scale = pending_scale ? pending_scale[feature] : 1.f;
    return [=](float mean, float m2) {
      return Factors{scale, norm.training ? mine.affine(norm, mean, m2 / batch) : mine.running_affine(norm)};
    };
  }
  __device__ float normalise(float z, const Factors& own) const { return own.affine(z * own.scale); }
  __device__ auto tracker_of(int64_t feature) const {
    const FeatureNorm mine(norm, feature);
    return [=](float mean, float m2) { mine.track(norm, feature, mean, m2, batch); };
  }
};

}  // namespace

void scale_features(const Problem& p) {
  scale_kernel<<<count_tiles(p, 4, 256), 256, 0, stream_of(p)>>>(Operands(p), p.norm.scale);
}

void merge_groups(const Call& p, Partials partials, Partials whole) {
  const Operands sizes(Problem{p});
  launch_dependent(merge_kernel, ceil_div(p.out, 32), dim3(32, 32), p, sizes, partials, whole);
}

void normalise(const Problem& p, Partials partials, const float* pending_scale) {
  launch_second_pass(p, ScaleAndNormalise{p.norm, pending_scale, p.batch}, partials);
}

}  // namespace fuselab
