// The products of a pass on the fp16 tensor cores, by the method of tuned/gemm.cuh: hi hi + hi lo + lo hi.
//
// The owned tiles stay in shared memory, and the tiles that are met pass through a pipeline. Probabilities and their
// gradients are split in registers, with a scale for each row and tile, so a row keeps its bits however small it is.
// Tensor cores truncate as they accumulate, so they sum only 64 terms, and ordinary rounding adds those sums up.
#pragma once

#include "cuda/attention/work.cuh"
#include "cuda/tuned/mainloop.cuh"

namespace fuselab::attention {

// The block's shared memory. kOwned is the number of operands that the pass owns tiles of.
template <int kDepth, int kOwned>
struct Shared {
  using Halves = TileOfHalves<kDepth>;
  static constexpr int kStages = at_most(4, 224 * 1024 / sizeof(Halves) - kOwned * kWarpgroups);
  using Pipeline = tuned::Pipeline<kStages, sizeof(Halves)>;

  Halves own[kOwned][kWarpgroups];
  Halves met[kStages];
  RowNotes notes[kStages];
  uint64_t pipeline_barriers[Pipeline::kBarrierBytes / 8];
  uint64_t own_barrier;

  __device__ static uint32_t address_of(const void* part) { return __cvta_generic_to_shared(part); }
  __device__ Pipeline pipeline() const { return {address_of(met), address_of(pipeline_barriers)}; }
  __device__ ptx::Barrier own_is_full() const { return {address_of(&own_barrier)}; }

  __device__ void init() const {
    pipeline().init(128 * kWarpgroups);
    own_is_full().init(1);
    ptx::fence_barrier_init();
  }

  // The producer's whole task. `work` is that of the block's first warpgroup.
  template <Owns kOwns>
  __device__ void fetch_all(const Arguments<kDepth>& args, const Work<kOwns>& work) const {
    own_is_full().arrive_expecting(sizeof(own));
    for (int i = 0; i < kOwned; ++i) {
      const Halves* both = args.own[i].halves + args.own[i].index_of(work.head, work.own_tile);
      ptx::bulk_load(address_of(own[i]), both, sizeof(own[i]), own_is_full());
    }
    Pipeline stages = pipeline();
    for (int tile = work.first_met; tile < work.end_met; ++tile) {
      if (!work.block_meets(tile)) continue;
      for (const SplitOperand<kDepth>& operand : args.met) {
        const int64_t index = operand.index_of(work.head, tile);
        stages.wait_empty();
        stages.full().arrive_expecting(sizeof(Halves) + sizeof(RowNotes));
        ptx::bulk_load(stages.buffer(), operand.halves + index, sizeof(Halves), stages.full());
        ptx::bulk_load(address_of(notes + stages.stage), operand.notes + index, sizeof(RowNotes), stages.full());
        stages.advance();
      }
    }
  }
};

// Scores as wgmma's register operand, in halves, with a scale for each of the thread's two rows.
struct SplitScores {
  uint32_t hi[4][4], lo[4][4];
  float down[2];

  __device__ __forceinline__ explicit SplitScores(const Scores& scores) {
    float largest[2] = {}, up[2];
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) largest[side_of(i)] = fmaxf(largest[side_of(i)], fabsf(scores[i]));
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const tuned::Scale scale(max_over_row(largest[side]));
      up[side] = scale.up;
      down[side] = scale.down;
    }
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 2)
      tuned::split_pair(scores[i], scores[i + 1], up[side_of(i)], hi[i / 8][i / 2 % 4], lo[i / 8][i / 2 % 4]);
#pragma unroll  // keeps the compiler from moving the split in between the MMAs
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(hi[i / 4][i % 4]), "+r"(lo[i / 4][i % 4]));
  }
};

template <int kDepth, int kOwned, Owns kOwns>
class HalfProducts {
  using Memory = Shared<kDepth, kOwned>;
  static constexpr int kPanels = TileOfHalves<kDepth>::kPanels;
  static constexpr int kToLow = TileOfHalves<kDepth>::kHalfBytes / 16, kToNextPanel = kPanelBytes / 16;

 public:
  // A tile that is met. Its products come out scaled, and `down` undoes that for value `i` of a fragment.
  struct Tile {
    uint32_t descriptor;
    const RowNotes* notes;
    ptx::Barrier empty;

    __device__ float down(int i) const { return notes->down[column_of(i)]; }
  };

  __device__ HalfProducts(const Arguments<kDepth>& args, const Work<kOwns>& work, const Memory& memory)
      : args_(args), work_(work), memory_(memory), stages_(memory.pipeline()) {}

  // What undoes the scale of one of the thread's rows in an owned operand.
  __device__ float own_down(int operand, int side) const {
    const SplitOperand<kDepth>& own = args_.own[operand];
    return own.notes[own.index_of(work_.head, work_.own_tile)].down[row_of(side)];
  }

  // Calls `visit(number, masking)` for each tile that the warpgroup meets. It must take and release two tiles.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) {
    memory_.own_is_full().wait(0);
    if (turn_.group == 1) turn_.pass();
#pragma unroll 1
    for (int tile = work_.first_met; tile < work_.end_met; ++tile) {
      const auto masking = Masking(tuned::opaque(int(work_.masking(work_.own_tile, tile)), 0));
      if (masking != Masking::kWhole)
        visit(tile, masking);
      else if (tuned::opaque(work_.block_meets(tile), 0))
        pass_over();
    }
    if (turn_.group == 0) turn_.wait();  // for the other's last pass
  }

  __device__ Tile take(int /*operand*/, int /*tile*/) {
    stages_.wait_full();
    const Tile taken{ptx::descriptor_of(stages_.buffer()), memory_.notes + stages_.stage, stages_.empty()};
    stages_.advance();
    return taken;
  }

  // Hands a tile back to the producer, after `add_rows` with weights that depend on all that was read of its notes.
  // Every thread arrives, as every thread has read the notes.
  __device__ void release(const Tile& tile) const { tile.empty.arrive(); }

  // The same at any other time. A read of the notes may still be waiting behind the other warpgroup's product.
  __device__ void release_early(const Tile& tile) const {
    ptx::fence_async_proxy();
    release(tile);
  }

  __device__ __forceinline__ void mask(Scores& scores, int tile, Masking masking) const {
    work_.mask(scores, tile, masking);
  }

  // The warpgroups take turns at the softmax, so that one's overlaps the other's products.
  __device__ void begin_softmax() const { turn_.wait(); }
  __device__ void end_softmax() const { turn_.pass(); }

  // Returns the owned rows of that operand times the tile's rows. The small products go first, or they would be
  // truncated. Their order is the same whichever side is owned, so every pass gets the same bits.
  __device__ __forceinline__ Scores dots(int operand, const Tile& tile) const {
    uint32_t own = ptx::descriptor_of(Memory::address_of(&memory_.own[operand][work_.own_tile % kWarpgroups]));
    own = tuned::opaque(own, 0);  // or each step's descriptor would be kept in a register of its own
    Scores d[kPanels];            // the large products of each panel have a sum of their own
    ptx::wgmma_fence();
#pragma unroll
    for (int product = 0; product < 3; ++product) {
      const bool is_large = product == 2;
      const bool own_is_low = product == (kOwns == Owns::kQueries ? 0 : 1), met_is_low = !is_large && !own_is_low;
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
        const int at = step / 4 * kToNextPanel + step % 4 * 2, sum = is_large ? step / 4 : 0;
        const bool is_first = sum ? step % 4 == 0 : product + step == 0;
        ptx::wgmma_from_shared(d[sum].value, own + own_is_low * kToLow + at, tile.descriptor + met_is_low * kToLow + at,
                               is_first ? ptx::Output::kNew : ptx::Output::kAdded);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>(d[0].value);
    if constexpr (kPanels == 2) {
      ptx::wgmma_wait<0>(d[1].value);
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) d[0][i] += d[1][i];
    }
    return d[0];
  }

  __device__ static SplitScores prepare(const Scores& weights) { return SplitScores(weights); }

  // Adds the tile's rows to `sums`, with those weights. They must include the tile's `down`.
  __device__ __forceinline__ void add_rows(Fragment<kDepth>& sums, const SplitScores& weights, const Tile& tile) const {
    constexpr int kToNextStep = 16 * 128 / 16;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint32_t hi = tile.descriptor + panel * kToNextPanel, lo = hi + kToLow;
      float d[kPanelColumns / 2];
      ptx::wgmma_fence();
      ptx::wgmma_untransposed(d, weights.lo[0], hi, ptx::Output::kNew);
#pragma unroll
      for (int j = 1; j < 4; ++j) ptx::wgmma_untransposed(d, weights.lo[j], hi + j * kToNextStep);
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::wgmma_untransposed(d, weights.hi[j], lo + j * kToNextStep);
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::wgmma_untransposed(d, weights.hi[j], hi + j * kToNextStep);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>(d);
#pragma unroll
      for (int i = 0; i < kPanelColumns / 2; ++i) {
        float& sum = sums[panel * kPanelColumns / 2 + i];
        sum = fmaf(d[i], weights.down[side_of(i)], sum);
        asm volatile("" : "+f"(sum));  // before the next panel's product needs registers
      }
    }
  }

 private:
  // Does a warpgroup's share of the signalling for a tile that only the other one meets.
  __device__ void pass_over() {
    release(take(0, 0));
    release(take(1, 0));
    begin_softmax();
    end_softmax();
  }

  const Arguments<kDepth>& args_;
  const Work<kOwns>& work_;
  const Memory& memory_;
  typename Memory::Pipeline stages_;
  const tuned::PingPong<true> turn_{};
};

}  // namespace fuselab::attention
