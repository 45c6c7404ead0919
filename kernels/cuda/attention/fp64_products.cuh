// The products of a pass in float64, for a head that split.cu found too wide. They are right for any range, and for
// Inf and NaN. The operands come straight from global memory, unscaled. half_products.cuh describes each member.
#pragma once

#include "cuda/attention/work.cuh"
#include "cuda/tuned/fp64.cuh"

namespace fuselab::attention {

template <int kDepth, Owns kOwns>
class Fp64Products {
 public:
  struct Tile {
    const float* first_row;
    int64_t row_stride;
    int rows, depth;  // from `first_row` to the tensor's edge
    const RowNotes* notes;
    bool inf_is_nan;

    __device__ static float down(int) { return 1.f; }
    __device__ float at(int row, int column) const {
      const float value = row < rows && column < depth ? __ldg(first_row + row * row_stride + column) : 0.f;
      return inf_is_nan && isinf(value) ? NAN : value;
    }
  };

  __device__ Fp64Products(const Arguments<kDepth>& args, const Work<kOwns>& work) : args_(args), work_(work) {}

  __device__ static float own_down(int, int) { return 1.f; }

  // As PyTorch does, it computes the tiles that the mask hides: a NaN in them shows.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    const int tiles = ceil_div(work_.met_length(), kTileRows);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile)
      if (work_.a.like == Like::kUnfused || !work_.is_future(work_.own_tile, tile))
        visit(tile, work_.a.mask.data ? Masking::kPartial : Masking::kNone);
  }

  __device__ __forceinline__ void mask(Scores& scores, int tile, Masking masking) const {
    const Scores unmasked = scores;
    work_.mask(scores, tile, masking);
    if (work_.a.like == Like::kFused || !work_.a.is_causal) return;
    const bool is_future = work_.is_future(work_.own_tile, tile);
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      const bool is_inside = tile * kTileRows + column_of(i) < work_.met_length();
      if (is_future || scores[i] == -INFINITY) scores[i] = is_inside ? unmasked[i] - INFINITY : -INFINITY;
    }
  }

  __device__ Tile take(int operand, int tile) const { return tile_of(args_.met[operand], tile); }
  __device__ static void release(const Tile&) {}
  __device__ static void release_early(const Tile&) {}
  __device__ static void begin_softmax() {}
  __device__ static void end_softmax() {}

  __device__ __forceinline__ Scores dots(int operand, const Tile& tile) const {
    const Tile own = tile_of(args_.own[operand], work_.own_tile);
    Scores scores;
#pragma unroll  // half the tile's rows at a time, for want of registers
    for (int first = 0; first < Scores::kCount; first += 16) {
      double d[16] = {};
#pragma unroll 1
      for (int start = 0; start < own.depth; start += 16) {
        const auto column = [&](int k) { return start + 4 * k + int(threadIdx.x % 4); };
        double a[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) a[i] = own.at(row_of(i % 2), column(i / 2));
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
          Quad b;
#pragma unroll
          for (int k = 0; k < 4; ++k) b.v[k] = tile.at(2 * (first + i) + threadIdx.x % 32 / 4, column(k));
          tuned::dmma(d + i, a, b);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) scores[first + i] = d[i];
    }
    return scores;
  }

  __device__ static Scores prepare(const Scores& weights) { return weights; }

  // The terms of a sum may come in any order, so each thread multiplies the weights that it already has.
  __device__ __forceinline__ void add_rows(Fragment<kDepth>& sums, const Scores& weights, const Tile& tile) const {
#pragma unroll
    for (int first = 0; first < sums.kCount; first += 4) {
      if (2 * first >= tile.depth) break;
      double d[4] = {sums[first], sums[first + 1], sums[first + 2], sums[first + 3]};
#pragma unroll
      for (int step = 0; step < Scores::kCount; step += 8) {
        double a[8];
        Quad b;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const int i = step + k / 2 * 4 + k % 2;
          a[2 * k] = weights[i];
          a[2 * k + 1] = weights[i + 2];
          b.v[k] = tile.at(column_of(i), 2 * first + threadIdx.x % 32 / 4);
        }
        tuned::dmma(d, a, b);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[first + i] = d[i];
    }
  }

 private:
  __device__ Tile tile_of(const SplitOperand<kDepth>& operand, int tile) const {
    const Heads& source = operand.source;
    const int first = tile * kTileRows;
    return {first_row_of(source, work_.head, args_.attention.heads) + first * source.row_stride,
            source.row_stride,
            source.length - first,
            source.depth,
            operand.notes + operand.index_of(work_.head, tile),
            work_.a.like == Like::kFused};
  }

  const Arguments<kDepth>& args_;
  const Work<kOwns>& work_;
};

}  // namespace fuselab::attention
