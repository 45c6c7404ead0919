#include "cuda/attention/mask.cuh"

namespace fuselab::attention {
namespace {

constexpr int kWarps = 4, kRowsAtOnce = 8;

// A warp reads one pair of tiles, and stops as soon as it knows that the masking is partial.
// `mask` has only the heads and the rows that are distinct.
__global__ __launch_bounds__(32 * kWarps) void classify_mask(Heads mask, int heads, Masking* entries, int64_t count) {
  const int64_t entry = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (entry >= count) return;
  const int down = tiles_for(mask.length), across = tiles_for(mask.depth);
  const int top = entry / across % down * kTileRows, left = entry % across * kTileRows + threadIdx.x % 32;
  const float* first_row = first_row_of(mask, entry / across / down, heads);

  bool hides_all = true, changes_nothing = true;
  for (int start = top; start < min(top + kTileRows, mask.length); start += kRowsAtOnce) {
#pragma unroll
    for (int i = 0; i < 2 * kRowsAtOnce; ++i) {
      const int row = min(start + i / 2, mask.length - 1), column = min(left + i % 2 * 32, mask.depth - 1);
      const float value = __ldg(first_row + row * mask.row_stride + column);
      hides_all &= is_masked_out(value);
      changes_nothing &= value == 0;
    }
    hides_all = __all_sync(kAllLanes, hides_all);
    changes_nothing = __all_sync(kAllLanes, changes_nothing);
    if (!hides_all && !changes_nothing) break;
  }
  entries[entry] = hides_all ? Masking::kWhole : changes_nothing ? Masking::kNone : Masking::kPartial;
}

}  // namespace

MaskMap map_mask(const Attention& attention, const Context& context) {
  Heads mask = attention.mask;
  if (!mask.data) return {};
  const int batch = mask.batch_stride ? attention.batch : 1, heads = mask.head_stride ? attention.heads : 1;
  if (!mask.row_stride) mask.length = 1;
  const int across = tiles_for(mask.depth);
  const int64_t of_head = int64_t{tiles_for(mask.length)} * across, count = batch * heads * of_head;
  auto* entries = static_cast<Masking*>(context.allocate(count));
  const auto stream = static_cast<cudaStream_t>(context.stream);
  classify_mask<<<ceil_div(count, kWarps), 32 * kWarps, 0, stream>>>(mask, heads, entries, count);
  return {entries, batch > 1 ? heads * of_head : 0, heads > 1 ? of_head : 0, mask.row_stride ? across : 0};
}

}  // namespace fuselab::attention
