// Rung 5, for half types: the tensor cores multiply. A warp hands them whole 16 x 16 fragments, and they add in fp32.
//
// One instruction of a warp now does what rung 4 needed 64 for, so the rest of the kernel is about feeding them. As in
// rung 4, the block keeps a slab of each operand in shared memory, and loads the next while it multiplies. A thread
// still carries every byte of those through its registers, which is the new limit. Hopper's TMA lifts it; see tuned/.
#pragma once

#include <mma.h>

#include "cuda/common/pass.cuh"

namespace fuselab::tensor_cores {

namespace wmma = nvcuda::wmma;

constexpr int kTile = 128, kDepth = 32, kThreads = 256;  // a block computes kTile rows and kTile columns of z
constexpr int kFragment = 16;
constexpr int kWarpRows = 64, kWarpColumns = 32;  // so the warps lie 2 x 4
constexpr int kDown = kWarpRows / kFragment, kAcross = kWarpColumns / kFragment;
constexpr int kVector = 8;                // half values in one 16-byte access
constexpr int kPitch = kDepth + kVector;  // the padding spreads a fragment's rows over the banks

template <class T>
using Slab = T[kTile][kPitch];
using Sums = wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float>;

// Carries a thread's share of a slab from global to shared memory. Two threads share each of the slab's lines.
template <bool kAligned, class T>
struct LineLoader {
  static constexpr int kVectors = kDepth / kVector / 2;
  const T* line;  // of x or of the weight
  uint4 vectors[kVectors];

  __device__ static int slab_line() { return threadIdx.x / 2; }
  __device__ static int column(int vector) { return (2 * vector + threadIdx.x % 2) * kVector; }

  // Loads the slab that starts at column `start`. Columns past the line's end read as zero.
  __device__ void load(int64_t start, int64_t in) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int64_t first = start + column(v);
      if constexpr (kAligned) {
        vectors[v] = first < in ? *reinterpret_cast<const uint4*>(line + first) : uint4{};
      } else {
        const auto* bits = reinterpret_cast<const uint16_t*>(line);
        const auto at = [&](int i) -> unsigned { return first + i < in ? bits[first + i] : 0; };
        const auto pair = [&](int i) { return at(i) | at(i + 1) << 16; };
        vectors[v] = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }

  __device__ void store(Slab<T>& slab) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) *reinterpret_cast<uint4*>(&slab[slab_line()][column(v)]) = vectors[v];
  }
};

// Adds the product of two slabs to a warp's sums. `x` and `weight` are the warp's first lines in them.
template <class T>
__device__ void multiply_slabs(const T* x, const T* weight, Sums (&sums)[kDown][kAcross]) {
#pragma unroll
  for (int k = 0; k < kDepth; k += kFragment) {
    // Read by columns, the weight's rows are W^T.
    wmma::fragment<wmma::matrix_b, kFragment, kFragment, kFragment, T, wmma::col_major> weights[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) wmma::load_matrix_sync(weights[j], weight + j * kFragment * kPitch + k, kPitch);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      wmma::fragment<wmma::matrix_a, kFragment, kFragment, kFragment, T, wmma::row_major> xs;
      wmma::load_matrix_sync(xs, x + i * kFragment * kPitch + k, kPitch);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) wmma::mma_sync(sums[i][j], xs, weights[j], sums[i][j]);
    }
  }
}

// Applies the epilogue to a warp's sums, whose first output is at `first_row` and `first_feature`, and stores them.
// Which lane holds which value of a fragment is not documented, so they pass through the warp's own shared memory.
template <class T, class Epilogue>
__device__ void finish(const OperandsOf<T>& a, const Epilogue& epilogue, const Sums (&sums)[kDown][kAcross],
                       int64_t first_row, int64_t first_feature, float (&staged)[kFragment][kWarpColumns]) {
  constexpr Gate kGate = Epilogue::kGate;
  constexpr int kSides = sides_of(kGate), kFeatures = kWarpColumns / kSides;
  const int lane = threadIdx.x % 32, column = lane % kFeatures * kSides;
  const int64_t feature = first_feature + lane % kFeatures, valid_feature = at_most(feature, a.out - 1);
  const auto apply = epilogue.of(valid_feature);
  float bias[kSides];
#pragma unroll
  for (int side = 0; side < kSides; ++side)
    bias[side] = a.bias ? float(a.bias[column_of(kGate, valid_feature, side, a.out)]) : 0.f;

#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j)
      wmma::store_matrix_sync(&staged[0][j * kFragment], sums[i][j], kWarpColumns, wmma::mem_row_major);
    __syncwarp();
#pragma unroll 4
    for (int r = lane / kFeatures; r < kFragment; r += kSides) {
      const Place place = a.place(first_row + i * kFragment + r, feature);
      const float* z = &staged[r][column];
      float y;
      if constexpr (kGate == Gate::kNone)
        y = apply(z[0] + bias[0], place);
      else
        y = apply(z[0] + bias[0], z[1] + bias[1], place);
      if (place.inside) a.y[place.row * a.out + feature] = T(y);
    }
    __syncwarp();
  }
}

template <class T>
union SharedMemory {
  struct {
    Slab<T> x[2], weight[2];
  } slabs;
  float staged[kThreads / 32][kFragment][kWarpColumns];  // once the slabs are done with
};

template <bool kAligned, class T, class Epilogue>
__global__ __launch_bounds__(kThreads) void tensor_core_gemm(OperandsOf<T> a, Epilogue epilogue) {
  __shared__ __align__(32) SharedMemory<T> shared;
  constexpr int kSides = sides_of(Epilogue::kGate), kFeatures = kTile / kSides;
  const Tile tile(a.out, kTile, kFeatures);
  const int warp = threadIdx.x / 32, warp_row = warp / 4 * kWarpRows, warp_column = warp % 4 * kWarpColumns;

  // A gate costs nothing here: the slab takes the weight's rows in an order that puts a feature's sides side by side.
  // Lines past the edge repeat the last one; their outputs are never stored.
  const int line = LineLoader<kAligned, T>::slab_line();
  const int64_t feature = at_most(tile.feature + line / kSides, a.out - 1);
  LineLoader<kAligned, T> x{a.x + at_most(tile.row + line, a.batch - 1) * a.in};
  LineLoader<kAligned, T> weight{a.weight + column_of(Epilogue::kGate, feature, line % kSides, a.out) * a.in};

  Sums sums[kDown][kAcross];
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) wmma::fill_fragment(sums[i / kAcross][i % kAcross], 0.f);
  x.load(0, a.in);
  weight.load(0, a.in);
  for (int64_t start = 0; start < a.in; start += kDepth) {
    // Two slabs take turns, so one barrier a step is enough: no warp can be more than a step ahead of another.
    const int now = start / kDepth % 2;
    x.store(shared.slabs.x[now]);
    weight.store(shared.slabs.weight[now]);
    __syncthreads();
    x.load(start + kDepth, a.in);
    weight.load(start + kDepth, a.in);
    multiply_slabs(shared.slabs.x[now][warp_row], shared.slabs.weight[now][warp_column], sums);
  }
  __syncthreads();

  finish(a, epilogue, sums, tile.row + warp_row, tile.feature + warp_column / kSides, shared.staged[warp]);
  gather_from_y<kTile, kFeatures>(a, epilogue, tile);
}

struct Gemm {
  static constexpr int tile_rows = kTile;
  explicit Gemm(const Call&) {}

  template <class T, class Epilogue>
  void launch(const ProblemOf<T>& p, Epilogue epilogue) const {
    const bool aligned = rows_aligned<kVector>(p.x, p.in) && rows_aligned<kVector>(p.weight, p.in);
    const auto kernel = aligned ? tensor_core_gemm<true, T, Epilogue> : tensor_core_gemm<false, T, Epilogue>;
    const unsigned tiles = count_tiles(p, kTile, kTile / sides_of(Epilogue::kGate));
    kernel<<<tiles, kThreads, 0, stream_of(p)>>>(OperandsOf<T>(p), epilogue);
  }
};

}  // namespace fuselab::tensor_cores
