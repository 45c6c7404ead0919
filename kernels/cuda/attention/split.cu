// Splits the operands of attention into tiles, in one pass, and marks the heads that are too wide for that.
//
// Rows may differ in size by any factor, since each has its scale. Within a row, a value under 2^-17 of the largest is
// small: it keeps fewer than 22 bits. A few of those are in any random data, and are lost in the sums' rounding. Where
// they make up an eighth of a row or of a tile's column, they may be all that an output is made of.
#include <algorithm>

#include "cuda/attention/tiles.cuh"
#include "cuda/tuned/split.cuh"

namespace fuselab::attention {
namespace {

constexpr int kWarps = 8, kRowsEach = kTileRows / kWarps;
constexpr float kLargest = 0x1p40f;  // the backward pass multiplies three operands, which must not overflow

// Counts small values in its upper half, and nonzero ones in its lower half.
struct Tally {
  unsigned counts;

  __device__ static unsigned of(float value, float up) {
    return value == 0 ? 0 : fabsf(value) * up < tuned::kFullPrecision ? 0x10001 : 1;
  }
  __device__ bool has_small() const { return counts >> 16; }
  __device__ bool is_wide() const { return has_small() && 8 * (counts >> 16) >= (counts & 0xFFFF); }
};

// A block takes a tile, and a warp eight of its rows. A lane has two neighbouring columns of each panel.
template <int kDepth>
__global__ __launch_bounds__(32 * kWarps) void split_heads(const __grid_constant__ SplitOperands<kDepth> all, int batch,
                                                           int heads) {
  constexpr int kEach = kDepth / 32;
  const SplitOperand<kDepth>& operand = (&all.query)[blockIdx.y];
  const Heads& source = operand.source;
  const int head = blockIdx.x / operand.tiles, tile = blockIdx.x % operand.tiles;
  if (head >= batch * heads) return;
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * kRowsEach;
  const auto column_of = [&](int i) { return i / 2 * kPanelColumns + 2 * lane + i % 2; };

  float values[kRowsEach][kEach];
  const int first_row = tile * kTileRows + top;
  const float* from = first_row_of(source, head, heads) + first_row * source.row_stride;
#pragma unroll
  for (int row = 0; row < kRowsEach; ++row, from += source.row_stride)
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      values[row][i] = first_row + row < source.length && column_of(i) < source.depth ? from[column_of(i)] : 0.f;

  bool is_wide = false;
  bool has_small = false;
  unsigned in_column[kEach] = {};
#pragma unroll
  for (int row = 0; row < kRowsEach; ++row) {
    unsigned bits = 0;  // magnitudes order as their bits do, and a NaN comes out largest
#pragma unroll
    for (const float value : values[row]) bits = max(bits, __float_as_uint(fabsf(value)));
    const float largest = __uint_as_float(__reduce_max_sync(kAllLanes, bits));
    const tuned::Scale scale(largest);
    if (lane == 0) operand.notes[blockIdx.x].down[top + row] = scale.down;

    // Swizzling xors the number of each 16 bytes with that of its row. `top` is a multiple of 8.
    char* to = operand.halves[blockIdx.x].bytes + (top + row) * 128 + (lane / 4 ^ row) * 16 + lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < kEach; i += 2, to += kPanelBytes) {
      uint32_t hi, lo;
      tuned::split_pair(values[row][i], values[row][i + 1], scale.up, hi, lo);
      *reinterpret_cast<uint32_t*>(to) = hi;
      *reinterpret_cast<uint32_t*>(to + TileOfHalves<kDepth>::kHalfBytes) = lo;
    }

    unsigned in_row = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const unsigned counts = Tally::of(values[row][i], scale.up);
      in_row += counts;
      in_column[i] += counts;
    }
    const Tally whole_row{__reduce_add_sync(kAllLanes, in_row)};
    is_wide |= whole_row.is_wide() || !(largest <= kLargest);
    has_small |= whole_row.has_small();
  }

  __shared__ unsigned columns[kDepth];
  if (threadIdx.x < kDepth) columns[threadIdx.x] = 0;
  if (__syncthreads_or(has_small)) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) atomicAdd(columns + column_of(i), in_column[i]);
    __syncthreads();
    // A short last tile has too few rows to tell a small column from chance.
    const bool counts_columns = tile == 0 || (tile + 1) * kTileRows <= source.length;
    is_wide |= counts_columns && threadIdx.x < kDepth && Tally{columns[threadIdx.x]}.is_wide();
  }
  if (is_wide) all.is_wide[head] = 1;
}

}  // namespace

template <int kDepth>
SplitOperands<kDepth> split_operands(const Attention& attention, const Context& context) {
  const int64_t heads = int64_t{attention.batch} * attention.heads;
  const auto describe = [](const Heads& source) {
    return SplitOperand<kDepth>{source, nullptr, nullptr, tiles_for(source.length)};
  };
  SplitOperands<kDepth> all{describe(attention.query), describe(attention.key), describe(attention.value),
                            describe(attention.grad_output)};

  // One allocation, since each costs the host about a microsecond.
  const int64_t tiles = heads * (all.query.tiles + all.key.tiles + all.value.tiles + all.grad_output.tiles);
  const int64_t bytes = tiles * (sizeof(TileOfHalves<kDepth>) + sizeof(RowNotes)) + heads * sizeof(int);
  auto* halves = static_cast<TileOfHalves<kDepth>*>(context.allocate(bytes));
  auto* notes = reinterpret_cast<RowNotes*>(halves + tiles);
  all.is_wide = reinterpret_cast<int*>(notes + tiles);
  for (SplitOperand<kDepth>* operand : {&all.query, &all.key, &all.value, &all.grad_output}) {
    operand->halves = halves;
    operand->notes = notes;
    halves += heads * operand->tiles;
    notes += heads * operand->tiles;
  }

  const auto stream = static_cast<cudaStream_t>(context.stream);
  cudaMemsetAsync(all.is_wide, 0, heads * sizeof(int), stream);
  const dim3 blocks(heads * std::max(all.query.tiles, all.key.tiles), attention.grad_output.data ? 4 : 3);
  split_heads<<<blocks, 32 * kWarps, 0, stream>>>(all, attention.batch, attention.heads);
  return all;
}

template SplitOperands<64> split_operands(const Attention&, const Context&);
template SplitOperands<128> split_operands(const Attention&, const Context&);

}  // namespace fuselab::attention
