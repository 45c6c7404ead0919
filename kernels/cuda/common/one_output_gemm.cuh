// The frame around the lower rungs of the ladder: a block of 32 x 32 threads, each of which ends with one output.
// A rung supplies `dot`, this thread's value of x W^T. threadIdx.x runs along the features, threadIdx.y down the rows.
#pragma once

#include "cuda/common/epilogues.cuh"

namespace fuselab {

constexpr int kSide = 32;

template <class Rung, class Epilogue>
__global__ __launch_bounds__(kSide* kSide) void one_output_gemm(Operands a, Epilogue epilogue) {
  const Tile tile(a.out, kSide, kSide);
  const int64_t row = tile.row + threadIdx.y, feature = tile.feature + threadIdx.x;
  const bool inside = row < a.batch && feature < a.out;

  // Threads past the edge repeat the last row or feature, so that a rung needs no guard for them.
  const float dot = Rung::dot(a, tile, at_most(row, a.batch - 1), at_most(feature, a.out - 1));
  float value = 0.f;
  if (inside) {
    const auto apply = epilogue.of(feature);
    a.y[row * a.out + feature] = value = apply(dot + a.bias_of(feature), Place{row, true});
  }

  if constexpr (Epilogue::kGathersRows) {
    __syncthreads();
    epilogue.gather(a.y, {tile.row, kSide, tile.feature, kSide}, threadIdx.y * kSide + threadIdx.x, kSide * kSide);
  }
  if constexpr (Epilogue::kStatistics) {
    if (!epilogue.partials.mean) return;
    const float mean = column_sum<kSide>(value) / at_most(kSide, a.batch - tile.row);
    const float m2 = column_sum<kSide>(inside ? (value - mean) * (value - mean) : 0.f);
    if (inside && threadIdx.y == 0) {
      epilogue.partials.mean[tile.group * a.out + feature] = mean;
      epilogue.partials.m2[tile.group * a.out + feature] = m2;
    }
  }
}

template <class Rung>
struct OneOutputGemm {
  static constexpr int tile_rows = kSide;
  explicit OneOutputGemm(const Problem&) {}

  template <class Epilogue>
  void launch(const Problem& p, Epilogue epilogue) const {
    one_output_gemm<Rung><<<count_tiles(p, kSide, kSide), dim3(kSide, kSide), 0, stream_of(p)>>>(Operands(p), epilogue);
  }
};

}  // namespace fuselab
