// The backward pass, as two passes that each compute the probabilities P again. With O the output:
//   dS = P * (dO V^T - dO . O)      dQ = scale dS K      dK = scale dS^T Q      dV = P^T dO
//
// A row's log-sum-exp is rounded to fp32, so exp(score - logsumexp) adds up to 1 only roughly, and not at all under a
// mask such as -1e9 on a whole row. The first pass therefore adds the probabilities up, and both divide by that.
#include "cuda/attention/launch.cuh"

namespace fuselab::attention {

// The scores that matter lie a few units under the log-sum-exp. An offset nearer to them makes the exponent smaller,
// and its rounding with it.
constexpr float kHeadroom = 4;

// Meets values and then keys, since it is done with the values sooner.
struct QueryGradient {
  static constexpr Owns kOwns = Owns::kQueries;
  static constexpr int kOwned = 2;

  // dO . O for one of the thread's rows.
  template <int kDepth>
  __device__ static float dot_with_output(const Attention& a, int head, int row) {
    const float* output = first_row_of(a.output, head, a.heads) + row * a.output.row_stride;
    const float* gradient = first_row_of(a.grad_output, head, a.heads) + row * a.grad_output.row_stride;
    double sum = 0;
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      const int column = 4 * i + threadIdx.x % 4;
      const bool inside = row < a.output.length && column < a.output.depth;
      sum += double{inside ? __ldg(output + column) : 0.f} * (inside ? __ldg(gradient + column) : 0.f);
    }
    return sum_over_row(sum);
  }

  template <int kDepth, class Products>
  __device__ __forceinline__ static void run(const Arguments<kDepth>& args, const Work<kOwns>& work,
                                             Products products) {
    const Attention& a = args.attention;
    float gradient_down[2], own_factor[2], offset[2], delta[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = work.own_row(side);
      gradient_down[side] = products.own_down(0, side);
      own_factor[side] = products.own_down(1, side) * a.scale;
      offset[side] = row < a.query.length ? first_row_of(a.logsumexp, work.head, a.heads)[row] - kHeadroom : 0.f;
      delta[side] = dot_with_output<kDepth>(a, work.head, row);
    }
    float total[2] = {};
    Fragment<kDepth> grad_query{};

    products.for_each_tile([&](int tile, Masking masking) {
      const auto values = products.take(0, tile);
      Scores ds = products.dots(0, values);
#pragma unroll
      for (int i = 0; i < ds.kCount; ++i)
        ds[i] = fmaf(ds[i] * values.down(i), gradient_down[side_of(i)], -delta[side_of(i)]);
      products.release_early(values);

      const auto keys = products.take(1, tile);
      const Scores dots = products.dots(1, keys);
      products.begin_softmax();
      Scores s = scaled(dots, own_factor, keys);
      products.mask(s, tile, masking);
      float added[2] = {};
#pragma unroll
      for (int i = 0; i < ds.kCount; ++i) {
        const float p = exponential(s[i] - offset[side_of(i)]);
        added[side_of(i)] += p;
        ds[i] = ds[i] * p * keys.down(i);
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) total[side] += added[side];
      const auto weights = products.prepare(ds);
      products.end_softmax();
      products.add_rows(grad_query, weights, keys);
      products.release(keys);
    });

    const int64_t index = args.own[0].index_of(work.head, work.own_tile);
    RowNotes &of_gradient = args.own[0].notes[index], &of_query = args.own[1].notes[index];
    float factor[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sum = sum_over_row(total[side]);
      const float inverse = sum == 0 || work.own_row(side) >= a.query.length ? 0.f : 1 / sum;
      factor[side] = inverse * a.scale;
      if (threadIdx.x % 4) continue;
      of_gradient.offset[row_of(side)] = delta[side];
      of_query.offset[row_of(side)] = offset[side];
      of_query.factor[row_of(side)] = inverse;
    }
    work.store(a.grad_query, grad_query, factor);
  }
};

// Its scores are transposed: a row is a key, and a column a query.
struct KeyAndValueGradients {
  static constexpr Owns kOwns = Owns::kKeys;
  static constexpr int kOwned = 2;

  template <int kDepth, class Products>
  __device__ __forceinline__ static void run(const Arguments<kDepth>& args, const Work<kOwns>& work,
                                             Products products) {
    const Attention& a = args.attention;
    const float own_factor[] = {products.own_down(0, 0) * a.scale, products.own_down(0, 1) * a.scale};
    const float value_down[] = {products.own_down(1, 0), products.own_down(1, 1)};
    Fragment<kDepth> grad_key{}, grad_value{};

    products.for_each_tile([&](int tile, Masking masking) {
      const auto queries = products.take(0, tile);
      Scores p = scaled(products.dots(0, queries), own_factor, queries);
      products.mask(p, tile, masking);
#pragma unroll
      for (int i = 0; i < p.kCount; ++i)
        p[i] = exponential(p[i] - queries.notes->offset[column_of(i)]) * queries.notes->factor[column_of(i)];

      const auto gradients = products.take(1, tile);
      Scores ds = products.dots(1, gradients);
      products.begin_softmax();
#pragma unroll
      for (int i = 0; i < p.kCount; ++i) {
        const float dp =
            fmaf(ds[i] * gradients.down(i), value_down[side_of(i)], -gradients.notes->offset[column_of(i)]);
        ds[i] = dp * p[i] * queries.down(i);
        p[i] *= gradients.down(i);
      }
      const auto weights = products.prepare(ds);
      products.end_softmax();
      products.add_rows(grad_key, weights, queries);
      products.release(queries);
      products.add_rows(grad_value, products.prepare(p), gradients);
      products.release(gradients);
    });

    work.store(a.grad_key, grad_key, {a.scale, a.scale});
    work.store(a.grad_value, grad_value, {1.f, 1.f});
  }
};

template <int kDepth>
void backward_at(const Attention& attention, const Context& context) {
  const auto [query, key, value, grad_output, is_wide] = split_operands<kDepth>(attention, context);
  const MaskMap map = map_mask(attention, context);
  launch<QueryGradient, kDepth>({attention, {grad_output, query}, {value, key}, is_wide, map}, context);
  launch<KeyAndValueGradients, kDepth>({attention, {key, value}, {query, grad_output}, is_wide, map}, context);
}

void backward(const Attention& attention, const Context& context) {
  fits_one_panel(attention) ? backward_at<64>(attention, context) : backward_at<128>(attention, context);
}

}  // namespace fuselab::attention
