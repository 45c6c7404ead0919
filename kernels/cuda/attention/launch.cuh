// The kernel that runs a pass of fp32 attention on Hopper's tensor cores. docs/attention.md describes the method.
//
// A pass says what it owns, and has a function `run` that is written once for both kinds of products.
//   warps 0-7   two warpgroups, which run the pass on one tile each
//   warp 8      the producer: one thread fetches the tiles
#pragma once

#include "cuda/attention/fp64_products.cuh"
#include "cuda/attention/half_products.cuh"

namespace fuselab::attention {

constexpr int kThreads = 128 * (kWarpgroups + 1);

// e^x by the hardware's exp2, which is good to 2^-22 and flushes subnormals.
__device__ inline float exponential(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * kLog2E));
  return result;
}

// Turns the dots with a tile into scores, still without the mask. `own_factor` has the owned rows' `down` and the
// scale.
template <class Tile>
__device__ __forceinline__ Scores scaled(Scores dots, const float (&own_factor)[2], const Tile& met) {
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) dots[i] = __fmul_rn(dots[i] * met.down(i), own_factor[side_of(i)]);
  return dots;
}

template <class Pass, int kDepth>
__global__ __launch_bounds__(kThreads, 1) void attend(const __grid_constant__ Arguments<kDepth> args) {
  extern __shared__ __align__(1024) char bytes[];
  const auto& memory = *reinterpret_cast<const Shared<kDepth, Pass::kOwned>*>(bytes);
  const int warpgroup = tuned::opaque(threadIdx.x / 128, 0);
  const Work<Pass::kOwns> work(args.attention, args.mask_map, warpgroup % kWarpgroups);
  const bool is_wide = tuned::opaque(args.is_wide[work.head], 0);
  if (threadIdx.x == 0) memory.init();
  __syncthreads();

  if (warpgroup == kWarpgroups) {
    ptx::shrink_registers<24>();
    if (threadIdx.x % 128 == 0 && !is_wide) memory.fetch_all(args, work);
  } else {
    ptx::grow_registers<240>();
    if (is_wide)
      Pass::run(args, work, Fp64Products(args, work));
    else
      Pass::run(args, work, HalfProducts(args, work, memory));
  }
}

template <class Pass, int kDepth>
void launch(const Arguments<kDepth>& args, const Context& context) {
  constexpr int kBytes = sizeof(Shared<kDepth, Pass::kOwned>);
  static_assert(kBytes <= 227 * 1024, "a block has 227 KiB of shared memory");
  const unsigned blocks = args.attention.batch * args.attention.heads * (args.own[0].tiles / kWarpgroups);
  cudaFuncSetAttribute(attend<Pass, kDepth>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  attend<Pass, kDepth><<<blocks, kThreads, kBytes, static_cast<cudaStream_t>(context.stream)>>>(args);
}

inline bool fits_one_panel(const Attention& a) {
  return a.query.depth <= kPanelColumns && a.value.depth <= kPanelColumns;
}

}  // namespace fuselab::attention
