// Moves the weight from global memory, through shared memory, into wgmma's register operands.
//
// TMA needs rows that start on 16-byte boundaries. Where they do, a step is two swizzled boxes of
// 32 columns. Where they do not, every fourth row is still off by the same amount: each of the four classes of rows
// is then fetched as a box of its own, from the boundary before it, and read a float at a time.
#pragma once

#include "cuda/tuned/ptx.cuh"
#include "cuda/tuned/schedule.h"
#include "cuda/tuned/split.cuh"
#include "cuda/tuned/tensor_map.cuh"

namespace fuselab::tuned {

inline Repeats repeats_of_weight(const Problem& p) { return {p.stack.matrices, p.stack.weight_stride}; }

struct RowMajorWeight {
  static constexpr int kBoxBytes = kFeatures * kRowBytes;
  static constexpr int kClassColumns = kDepth + 4, kClassBytes = kFeatures / 4 * kClassColumns * 4;
  static constexpr int kStageBytes = 4 * kClassBytes;
  static_assert(kStageBytes >= 2 * kBoxBytes && kStageBytes % 1024 == 0,
                "a stage holds either form, and swizzles whole");

  CUtensorMap maps[4];
  int shifts[4];  // floats between a class's boundary and its first column
  bool aligned;

  explicit RowMajorWeight(const Problem& p) : maps{}, shifts{}, aligned(rows_aligned(p.weight, p.in)) {
    if (aligned) maps[0] = map_of(p.weight, p.out, p.in, p.in, kFeatures, 32, repeats_of_weight(p));
    for (int c = 0; c < 4 && !aligned; ++c) {
      const int64_t first = at_most(c, p.out - 1);  // a map cannot be empty; these outputs are never stored
      const float* row = p.weight + first * p.in;
      shifts[c] = reinterpret_cast<uintptr_t>(row) % 16 / 4;
      maps[c] = map_of(row - shifts[c], ceil_div(p.out - first, 4), shifts[c] + p.in, 4 * p.in, kFeatures / 4,
                       kClassColumns, repeats_of_weight(p));
    }
  }

  explicit RowMajorWeight(const CUtensorMap& map) : maps{map}, shifts{}, aligned(true) {}

  __device__ void fetch(uint32_t stage, int matrix, int feature, int column, ptx::Barrier full) const {
    full.arrive_expecting(aligned ? 2 * kBoxBytes : kStageBytes);
    if (aligned)
      for (int box = 0; box < 2; ++box)
        ptx::tma_load(stage + box * kBoxBytes, maps[0], column + 32 * box, feature, matrix, full);
    else
      for (int c = 0; c < 4; ++c) ptx::tma_load(stage + c * kClassBytes, maps[c], column, feature / 4, matrix, full);
  }

  // Where within a stage this thread's first quad of its first or second feature lies.
  __device__ uint32_t place_of(int first_feature, int side) const {
    const int feature = first_feature + side;
    const int quad = quad_for(threadIdx.x % 4, 0), c = feature % 4;
    if (aligned) return feature * kRowBytes + (quad ^ feature % 8) * 16;
    return c * kClassBytes + (feature / 4 * kClassColumns + shifts[c] + 4 * quad) * 4;
  }

  // This thread's quads of its two features, one for each MMA of the step.
  __device__ __forceinline__ void read(uint32_t stage, const uint32_t (&places)[2], float4 (&quads)[2][4]) const {
    constexpr int kSecond = quad_for(0, 1) * 16;
    if (aligned) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        quads[i / 4][i % 4] = ptx::load_shared(((stage + places[i / 4]) ^ i % 2 * kSecond) + i / 2 % 2 * kBoxBytes);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto at = [&](int k) {
          return ptx::load_shared_float(stage + places[i / 4] + i % 2 * kSecond + i / 2 % 2 * 128 + 4 * k);
        };
        quads[i / 4][i % 4] = {at(0), at(1), at(2), at(3)};
      }
    }
  }
};

// The weight of a gate whose sides are its halves, with rows on 16-byte boundaries. The map's dimensions are the
// column, the side and the gate's feature. So a box arrives interleaved, and a thread's two features are both sides.
struct WeightInHalves : RowMajorWeight {
  explicit WeightInHalves(const Problem& p)
      : RowMajorWeight(map_of(p.weight, 2, p.in, p.out / 2 * p.in, 2, 32, Repeats{p.out / 2, p.in, kFeatures / 2})) {}

  __device__ void fetch(uint32_t stage, int, int feature, int column, ptx::Barrier full) const {
    full.arrive_expecting(2 * kBoxBytes);
    for (int box = 0; box < 2; ++box)
      ptx::tma_load(stage + box * kBoxBytes, maps[0], column + 32 * box, 0, feature / 2, full);
  }
};

// A weight that is stored [in, out], with rows on 16-byte boundaries. A step is four swizzled boxes of 32 features, and
// one 8-byte load gives a column of both of a thread's features. Here wgmma's own order of the columns has no bank
// conflicts, so x is not permuted.
struct TransposedWeight {
  static constexpr int kBoxBytes = kDepth * kRowBytes;
  static_assert(4 * kBoxBytes <= RowMajorWeight::kStageBytes, "the stages are sized for the other form");
  CUtensorMap map;

  explicit TransposedWeight(const Problem& p)
      : map(map_of(p.weight, p.in, p.out, p.out, kDepth, 32, repeats_of_weight(p))) {}

  __device__ void fetch(uint32_t stage, int matrix, int feature, int column, ptx::Barrier full) const {
    full.arrive_expecting(4 * kBoxBytes);
    for (int box = 0; box < 4; ++box)
      ptx::tma_load(stage + box * kBoxBytes, map, feature + 32 * box, column, matrix, full);
  }

  // Where within a stage this thread's first even or odd column lies.
  __device__ uint32_t place_of(int feature, int odd) const {
    const int column = threadIdx.x % 4 * 2 + odd;
    return feature / 32 * kBoxBytes + column * kRowBytes + (feature % 32 / 4 ^ column) * 16 + feature % 4 * 4;
  }

  __device__ __forceinline__ void read(uint32_t stage, const uint32_t (&places)[2], float4 (&quads)[2][4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto at = [&](int i) {
        return ptx::load_shared_pair(stage + places[i % 2] + (16 * j + i / 2 * 8) * kRowBytes);
      };
      const float2 pairs[] = {at(0), at(1), at(2), at(3)};
      quads[0][j] = {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x};
      quads[1][j] = {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y};
    }
  }
};

// One step of a thread's two features, split with a scale each.
struct SplitWeight {
  uint32_t hi[4][4], lo[4][4];
  float down[2];

  // Four lanes share a feature, and so its largest magnitude.
  __device__ static float largest_in(const float4 (&quads)[4]) {
    float largest = 0;
#pragma unroll
    for (const float4& quad : quads) largest = largest_of(quad, largest);
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    return fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }

  __device__ __forceinline__ SplitWeight(const float4 (&quads)[2][4], const float (&largest)[2]) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Scale scale(largest[side]);
      down[side] = scale.down;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        split_pair(quads[side][j].x, quads[side][j].y, scale.up, hi[j][side], lo[j][side]);
        split_pair(quads[side][j].z, quads[side][j].w, scale.up, hi[j][side + 2], lo[j][side + 2]);
      }
    }
#pragma unroll  // keeps the compiler from moving the split in between the MMAs
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(hi[i / 4][i % 4]), "+r"(lo[i / 4][i % 4]));
  }
};

}  // namespace fuselab::tuned
