// The Hopper instructions that the tuned GEMM uses. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fuselab::ptx {

// An mbarrier. A phase ends when `count` arrivals and all the bytes that it expects have come.
struct Barrier {
  uint32_t at;

  __device__ void init(int count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(count));
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory"); }
  __device__ void arrive_in_block(int rank) const {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(at),
        "r"(rank)
        : "memory");
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  __device__ void wait(int parity) const {
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra AGAIN;}" ::"r"(at),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// True in one lane of the warp. The compiler knows that, so what the lane hands to TMA stays in uniform registers.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Finishes this thread's ordinary accesses to shared memory before TMA may touch it. An mbarrier's arrival does not.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A named barrier for two warpgroups: one waits at it until the other has arrived.
__device__ inline void wait_at(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier)); }
__device__ inline void arrive_at(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier)); }

template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// TMA fetches a box of a matrix, with zeros past its edges, and counts the bytes at `barrier`.
__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, int column, int row, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.at)
      : "memory");
}

// The same, multicast to both blocks of a cluster by one read of L2.
__device__ inline void tma_load_multicast(uint32_t to, const CUtensorMap& map, int column, int row, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.at), "h"(uint16_t{3})
      : "memory");
}

// The same for one matrix of a stack, which the map describes in three dimensions.
__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, int column, int row, int matrix, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier.at)
      : "memory");
}

// TMA copies bytes as they lie, from and to 16-byte boundaries, and counts them at `barrier`.
__device__ inline void bulk_load(uint32_t to, const void* from, int bytes, Barrier barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier.at)
               : "memory");
}

__device__ inline float load_shared_float(uint32_t from) {
  float v;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(from) : "memory");
  return v;
}

__device__ inline float2 load_shared_pair(uint32_t from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}

__device__ inline float4 load_shared(uint32_t from) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

__device__ inline void store_shared(uint32_t to, float v) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(v) : "memory");
}

// Predicated stores. Given an `if`, the compiler branches around each store and its address arithmetic.
__device__ inline void store_if(bool wanted, float* to, float v) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int{wanted}), "l"(to), "f"(v));
}
__device__ inline void store_if(bool wanted, float* to, float2 v) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(int{wanted}), "l"(to),
               "f"(v.x), "f"(v.y));
}

// Accesses that other blocks make at the same time. They go to L2, and each half of the 16 bytes is atomic.
__device__ inline void store_relaxed(uint4* to, uint4 v) {
  asm volatile(
      "{.reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4}; st.relaxed.gpu.global.v2.b64 [%0], {a, b};}" ::"l"(
          to),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
__device__ inline void load_relaxed_if(bool wanted, uint4& v, const uint4* from) {
  asm volatile(
      "{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %4, 0; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3};"
      " @p ld.relaxed.gpu.global.v2.b64 {a, b}, [%5]; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b;}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "r"(int{wanted}), "l"(from));
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the group of wgmmas that writes d, which `kLater` groups follow.
template <int kLater, int kCount>
__device__ __forceinline__ void wgmma_wait(float (&d)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");  // no read of d may move above the wait
}

#define FUSELAB_D4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define FUSELAB_D16(c, i) FUSELAB_D4(c, i), FUSELAB_D4(c, i + 4), FUSELAB_D4(c, i + 8), FUSELAB_D4(c, i + 12)
#define FUSELAB_D32(c, i) FUSELAB_D16(c, i), FUSELAB_D16(c, i + 16)
#define FUSELAB_D64(c, i) FUSELAB_D32(c, i), FUSELAB_D32(c, i + 32)
#define FUSELAB_R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FUSELAB_R32 FUSELAB_R16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FUSELAB_R64                                                  \
  FUSELAB_R32                                                        \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FUSELAB_WGMMA(shape, count, inputs, layouts, constraint, add, ...)                                    \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" FUSELAB_R##count "}, " inputs ", " add  \
                                                                                       ", 1, 1, " layouts ";" \
               : FUSELAB_D##count(constraint, 0)                                                              \
               : __VA_ARGS__)
// `layouts` has a 1 for each operand in shared memory whose rows run along the sum.
#define FUSELAB_MMA(shape, count, inputs, layouts, ...)                     \
  if constexpr (kCount == count) {                                          \
    if (output == Output::kAdded)                                           \
      FUSELAB_WGMMA(shape, count, inputs, layouts, "+f", "1", __VA_ARGS__); \
    else if (output == Output::kOverwritten)                                \
      FUSELAB_WGMMA(shape, count, inputs, layouts, "+f", "0", __VA_ARGS__); \
    else                                                                    \
      FUSELAB_WGMMA(shape, count, inputs, layouts, "=f", "0", __VA_ARGS__); \
  }
#define FUSELAB_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// Both of the last two give d = a b^T. With kOverwritten it stays in the registers that it was in: the compiler could
// otherwise start the product in further ones while the old values are still being read, and spill for it.
enum class Output { kAdded, kOverwritten, kNew };

// The low word of wgmma's descriptor for an operand in shared memory. Adding 1 moves it 16 bytes on.
// A transposed operand that is over 64 values wide lies in panels, which are `panel_bytes` apart.
__device__ inline uint32_t descriptor_of(uint32_t address, uint32_t panel_bytes = 16) {
  return (address & 0x3FFFF) >> 4 | panel_bytes / 16 << 16;
}

// The whole descriptor, for rows of 128 bytes that are swizzled.
__device__ inline uint64_t swizzled(uint32_t low_word) {
  constexpr uint64_t kEightRows = 1024 / 16, kSwizzle128 = 1;
  return low_word | kEightRows << 32 | kSwizzle128 << 62;
}

// d += a b^T, or d = a b^T, for a warpgroup. a is 64 x 16 in registers; b is 2 kCount x 16 in shared memory.
template <int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint32_t b,
                                      Output output = Output::kAdded) {
  static_assert(kCount == 16 || kCount == 32 || kCount == 64, "no wgmma is spelled out for this width");
  FUSELAB_MMA("m64n32k16", 16, "{%16,%17,%18,%19}, %20", "0", FUSELAB_A, "l"(swizzled(b)))
  FUSELAB_MMA("m64n64k16", 32, "{%32,%33,%34,%35}, %36", "0", FUSELAB_A, "l"(swizzled(b)))
  FUSELAB_MMA("m64n128k16", 64, "{%64,%65,%66,%67}, %68", "0", FUSELAB_A, "l"(swizzled(b)))
}

// The same with a in shared memory too, and a b of 64 x 16.
__device__ __forceinline__ void wgmma_from_shared(float (&d)[32], uint32_t a, uint32_t b, Output output) {
  constexpr int kCount = 32;
  FUSELAB_MMA("m64n64k16", 32, "%32, %33", "0, 0", "l"(swizzled(a)), "l"(swizzled(b)))
}

// d += a b, or d = a b. a is 64 x 16 in registers, and b is 16 x 64 in shared memory.
__device__ __forceinline__ void wgmma_untransposed(float (&d)[32], const uint32_t (&a)[4], uint32_t b,
                                                   Output output = Output::kAdded) {
  constexpr int kCount = 32;
  FUSELAB_MMA("m64n64k16", 32, "{%32,%33,%34,%35}, %36", "1", FUSELAB_A, "l"(swizzled(b)))
}

}  // namespace fuselab::ptx
