// The forward pass, with an online softmax: the sums so far are rescaled whenever a row's largest score rises.
#include "cuda/attention/launch.cuh"

namespace fuselab::attention {

struct Forward {
  static constexpr Owns kOwns = Owns::kQueries;
  static constexpr int kOwned = 1;

  template <int kDepth, class Products>
  __device__ __forceinline__ static void run(const Arguments<kDepth>& args, const Work<kOwns>& work,
                                             Products products) {
    const Attention& a = args.attention;
    const float own_factor[] = {products.own_down(0, 0) * a.scale, products.own_down(0, 1) * a.scale};
    float largest[] = {-INFINITY, -INFINITY};
    float total[2] = {};  // of this thread's columns
    Fragment<kDepth> output{};

    products.for_each_tile([&](int tile, Masking masking) {
      const auto keys = products.take(0, tile);
      const Scores dots = products.dots(0, keys);
      products.begin_softmax();
      Scores p = scaled(dots, own_factor, keys);
      products.mask(p, tile, masking);

      float rising[] = {largest[0], largest[1]}, offset[2], kept[2];
#pragma unroll
      for (int i = 0; i < p.kCount; ++i) rising[side_of(i)] = fmaxf(rising[side_of(i)], p[i]);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        rising[side] = max_over_row(rising[side]);
        offset[side] = rising[side] == -INFINITY ? 0.f : rising[side];
        kept[side] = exponential(largest[side] - offset[side]);
        largest[side] = rising[side];
      }

      const auto values = products.take(1, tile);
      float added[2] = {};
#pragma unroll
      for (int i = 0; i < p.kCount; ++i) {
        p[i] = exponential(p[i] - offset[side_of(i)]);
        added[side_of(i)] += p[i];
        p[i] *= values.down(i);
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) total[side] = fmaf(total[side], kept[side], added[side]);
#pragma unroll
      for (int i = 0; i < output.kCount; ++i) output[i] *= kept[side_of(i)];
      const auto weights = products.prepare(p);
      products.end_softmax();
      products.add_rows(output, weights, values);
      products.release(keys);
      products.release(values);
    });

    float factor[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sum = sum_over_row(total[side]);
      const bool is_masked = is_masked_out(largest[side]) && !isnan(sum);  // such a row gives zeros
      factor[side] = is_masked ? 0.f : 1 / sum;
      const int row = work.own_row(side);
      if (a.logsumexp.data && row < a.logsumexp.length && threadIdx.x % 4 == 0) {
        const float logsumexp = is_masked ? 0.f : largest[side] + logf(sum);
        first_row_of(a.logsumexp, work.head, a.heads)[row] = row < a.query.length ? logsumexp : INFINITY;
      }
    }
    work.store(a.output, output, factor);
  }
};

template <int kDepth>
void forward_at(const Attention& attention, const Context& context) {
  const auto split = split_operands<kDepth>(attention, context);
  const MaskMap map = map_mask(attention, context);
  launch<Forward, kDepth>({attention, {split.query}, {split.key, split.value}, split.is_wide, map}, context);
}

void forward(const Attention& attention, const Context& context) {
  fits_one_panel(attention) ? forward_at<64>(attention, context) : forward_at<128>(attention, context);
}

}  // namespace fuselab::attention
