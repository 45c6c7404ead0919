// Splits an x that lies transposed in memory, as the gradient does in dW = dY^T X. The halves come out row-major.
//
// Lanes take neighbouring rows, so that loads coalesce, and each thread takes whole groups of 32 columns. A row is
// spread over many blocks, so a first kernel finds its largest magnitude, and the last block of the second its bound.
#include "cuda/tuned/split.cuh"

namespace fuselab::tuned {
namespace {

constexpr int kWarps = 8, kEnoughBlocks = 1024;

// What the blocks add up for one row. Integers, so that the order of the atomics does not matter.
struct Totals {
  unsigned long long squares;
  int small, has_nan;
};

struct Strips {
  float* largest;  // [chunks, batch]
  Totals* totals;  // [batch]
  int* arrived;    // blocks, for each strip of 32 rows
  int chunks;      // blocks that share a strip

  __device__ void go_to_own_matrix(int64_t batch) {
    largest += blockIdx.y * batch * chunks;
    totals += blockIdx.y * batch;
    arrived += blockIdx.y * ceil_div(batch, 32);
  }

  __device__ int strip() const { return blockIdx.x / chunks; }
  __device__ int chunk() const { return blockIdx.x % chunks; }
  __device__ int row() const { return strip() * 32 + threadIdx.x; }

  // Calls `visit(first column, values)` for each of this thread's groups.
  template <class Visit>
  __device__ __forceinline__ void for_each_group(const Operands& a, Visit visit) const {
    const float* x = a.x + at_most(row(), a.batch - 1);  // rows past the edge repeat the last, and are never stored
    for (int first = (chunk() * kWarps + threadIdx.y) * 32; first < a.in; first += chunks * kWarps * 32) {
      float values[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = first + i < a.in ? x[(first + i) * a.batch] : 0.f;
      visit(first, values);
    }
  }
};

__device__ float max_over_warps(float value) {
  __shared__ float values[kWarps][32];
  values[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  for (const auto& warp : values) value = fmaxf(value, warp[threadIdx.x]);
  return value;
}

__global__ __launch_bounds__(32 * kWarps) void split_columns_largest(Operands a, SplitX split, Strips s,
                                                                     ToClear clear) {
  split.go_to_own_matrix(a);
  s.go_to_own_matrix(a.batch);
  clear(split, a.batch);
  float largest = 0;
  s.for_each_group(a, [&](int, const float (&values)[32]) {
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  });
  largest = max_over_warps(largest);
  if (threadIdx.y || s.row() >= a.batch) return;
  s.largest[s.chunk() * a.batch + s.row()] = largest;
  if (s.chunk() == 0) s.totals[s.row()] = {}, s.arrived[s.strip()] = 0;
}

// A lane has 32 halves of its row. They pass through shared memory, so that four lanes store one row's 64 bytes.
__device__ void store_group(__half* to, int64_t pitch, int rows, const uint32_t (&pairs)[16]) {
  __shared__ uint4 staged[kWarps][32][5];  // one more than 4, against bank conflicts
  uint4(&ours)[32][5] = staged[threadIdx.y];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    ours[threadIdx.x][i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  __syncwarp();
#pragma unroll
  for (int i = 0, row = threadIdx.x / 4; i < 4; ++i, row += 8)
    if (row < rows) reinterpret_cast<uint4*>(to + row * pitch)[threadIdx.x % 4] = ours[row][threadIdx.x % 4];
}

template <bool kPermuted>
__global__ __launch_bounds__(32 * kWarps) void split_columns(Operands a, SplitX split, Strips s) {
  let_next_grid_start();
  split.go_to_own_matrix(a);
  s.go_to_own_matrix(a.batch);
  const int row = s.row();
  float largest = 0;
  for (int chunk = threadIdx.y; chunk < s.chunks && row < a.batch; chunk += kWarps)
    largest = fmaxf(largest, s.largest[chunk * a.batch + row]);
  largest = max_over_warps(largest);
  const Scale scale(largest);

  RowSummary mine;
  s.for_each_group(a, [&](int first, const float (&values)[32]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) mine.add(values[i], scale, first + i);
    uint32_t hi[16], lo[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int from = kPermuted ? 4 * quad_for(i % 4, i / 8) + i / 4 % 2 * 2 : 2 * i;
      split_pair(values[from], values[from + 1], scale.up, hi[i], lo[i]);
    }
    const int64_t top = s.strip() * 32, at = top * split.pitch + first;
    store_group(split.hi + at, split.pitch, a.batch - top, hi),
        store_group(split.lo + at, split.pitch, a.batch - top, lo);
  });

  if (mine.squares != 0 && row < a.batch) {
    Totals& totals = s.totals[row];
    if (isnan(mine.squares)) totals.has_nan = 1;
    atomicAdd(&totals.squares, __float2ull_ru(mine.squares));
    mine.small.append(split.scales.small[row], totals.small);
  }
  __threadfence();
  __syncthreads();
  const bool first_thread = threadIdx.x == 0 && threadIdx.y == 0;
  if (!__syncthreads_or(first_thread && atomicAdd(s.arrived + s.strip(), 1) == s.chunks - 1)) return;
  __threadfence();
  if (threadIdx.y || row >= a.batch) return;
  const Totals* totals = s.totals + row;
  split.scales.write(row, largest, __ldcg(&totals->has_nan) ? NAN : __ldcg(&totals->squares), __ldcg(&totals->small));
}

}  // namespace

void split_transposed(const Problem& p, const SplitX& split, ToClear clear) {
  const int64_t strips = ceil_div(p.batch, 32);
  const int matrices = p.stack.matrices;
  const int chunks = at_most(ceil_div(kEnoughBlocks, matrices * strips), ceil_div(p.in, 32 * kWarps));
  const int64_t rows = matrices * p.batch;
  const Strips s{p.scratch<float>(chunks * rows), p.scratch<Totals>(rows), p.scratch<int>(matrices * strips), chunks};
  const dim3 blocks(strips * chunks, matrices), threads(32, kWarps);
  split_columns_largest<<<blocks, threads, 0, stream_of(p)>>>(Operands(p), split, s, clear);
  const auto kernel = split.permuted ? split_columns<true> : split_columns<false>;
  kernel<<<blocks, threads, 0, stream_of(p)>>>(Operands(p), split, s);
}

}  // namespace fuselab::tuned
