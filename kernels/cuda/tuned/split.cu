// Splits a row-major x: a block holds one or more whole rows, and reads them once.
#include <algorithm>

#include "cuda/tuned/split.cuh"

namespace fuselab::tuned {
namespace {

constexpr int kHeld = 8;  // quads that a thread keeps in registers between its two passes

// Combines a value over the blockDim.x threads of a row, in a fixed order. It is also a barrier for them.
template <class Combine>
__device__ float over_row(float value, Combine combine) {
  __shared__ float shares[32];
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  const int warps = blockDim.x / 32;
  if (warps == 1) return __syncwarp(), value;
  float* mine = shares + threadIdx.y * warps;
  __syncthreads();
  if (threadIdx.x % 32 == 0) mine[threadIdx.x / 32] = value;
  __syncthreads();
  value = mine[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, mine[warp]);
  return value;
}

// An MMA wants the first halves of four quads side by side, then their second halves. Two lanes swap to get there.
__device__ void store_in_mma_order(__half* row, int quad, uint32_t first, uint32_t second, bool inside) {
  const bool odd = quad % 2;
  const uint32_t theirs = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
  const int place = quad / 8 * 8 + quad / 2 % 2 * 4 + odd * 2 + quad / 4 % 2;  // the inverse of quad_for
  if (inside) reinterpret_cast<uint2*>(row)[place] = odd ? make_uint2(theirs, second) : make_uint2(first, theirs);
}

template <bool kAligned, bool kPermuted>
__global__ __launch_bounds__(1024) void split_rows(Operands a, SplitX split, ToClear clear) {
  let_next_grid_start();
  split.go_to_own_matrix(a);
  __shared__ int small_counts[4];
  if (threadIdx.x == 0) small_counts[threadIdx.y] = 0;

  const int64_t row = blockIdx.x * static_cast<int64_t>(blockDim.y) + threadIdx.y;
  const int quads = split.pitch / 4, step = blockDim.x, width = row < a.batch ? a.in : 0;
  const auto load = [&](int first) {
    const int column = 4 * (first + threadIdx.x);
    const Quad q = Quad::load<kAligned>(a.x + row * a.in + column, width - column);
    return make_float4(q.v[0], q.v[1], q.v[2], q.v[3]);
  };

  float4 held[kHeld];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = load(i * step);
  clear(split, a.batch);  // while the loads travel
#pragma unroll
  for (const float4& v : held) largest = largest_of(v, largest);
  for (int first = kHeld * step; first < quads; first += step) largest = largest_of(load(first), largest);
  largest = over_row(largest, [](float p, float q) { return fmaxf(p, q); });
  const Scale scale(largest);

  RowSummary mine;
  const auto emit = [&](int first, float4 v) {
    int column = 4 * (first + threadIdx.x);
    for (const float value : {v.x, v.y, v.z, v.w}) mine.add(value, scale, column++);
    uint32_t hi[2], lo[2];
    split_pair(v.x, v.y, scale.up, hi[0], lo[0]);
    split_pair(v.z, v.w, scale.up, hi[1], lo[1]);
    const int quad = first + threadIdx.x;
    const bool inside = row < a.batch && quad < quads;
    for (int half = 0; half < 2; ++half) {
      __half* to = (half ? split.lo : split.hi) + row * split.pitch;
      const uint32_t (&pairs)[2] = half ? lo : hi;
      if constexpr (kPermuted)
        store_in_mma_order(to, quad, pairs[0], pairs[1], inside);
      else if (inside)
        reinterpret_cast<uint2*>(to)[quad] = {pairs[0], pairs[1]};
    }
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    if (i * step < quads) emit(i * step, held[i]);
  for (int first = kHeld * step; first < quads; first += step) emit(first, load(first));

  mine.small.append(split.scales.small[row], small_counts[threadIdx.y]);
  const float squares = over_row(mine.squares, [](float p, float q) { return p + q; });
  if (threadIdx.x == 0 && row < a.batch) split.scales.write(row, largest, squares, small_counts[threadIdx.y]);
}

}  // namespace

SplitX split_x(const Problem& p, int tile_rows, ToClear clear) {
  const int64_t pitch = ceil_div(p.in, 32) * 32, padded_rows = ceil_div(p.batch, tile_rows) * tile_rows;
  const int64_t values = p.stack.matrices * p.batch * pitch, rows = p.stack.matrices * padded_rows;
  // One allocation, since each costs the host about a microsecond.
  __half* hi = p.scratch<__half>(2 * values + rows * (2 * sizeof(float) + sizeof(SmallList)) / 2);
  float* rest = reinterpret_cast<float*>(hi + 2 * values);
  const RowScales scales{rest, rest + rows, reinterpret_cast<SmallList*>(rest + 2 * rows)};
  const SplitX split{hi, hi + values, scales, pitch, padded_rows, !p.weight_transposed, p.stack.x_stride};
  if (p.x_transposed) return split_transposed(p, split, clear), split;

  // With few rows the time is all latency, so each row is spread over more threads.
  const int quads_each = p.stack.matrices * p.batch >= 512 ? kHeld : 2;
  const int across = at_most(1024, ceil_div(pitch / 4, 32 * quads_each) * 32), down = ceil_div(128, across);
  const bool aligned = rows_aligned(p.x, p.in);
  const auto kernel = split.permuted ? (aligned ? split_rows<true, true> : split_rows<false, true>)
                                     : (aligned ? split_rows<true, false> : split_rows<false, false>);
  const int64_t to_clear = ceil_div(clear.count, 8 * across * down * p.stack.matrices);
  const dim3 blocks(std::max(ceil_div(p.batch, down), to_clear), p.stack.matrices);
  kernel<<<blocks, dim3(across, down), 0, stream_of(p)>>>(Operands(p), split, clear);
  return split;
}

}  // namespace fuselab::tuned
