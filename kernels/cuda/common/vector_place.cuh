// Lets a generated epilogue, which is written for one value, read and write its further matrices in vectors.
//
// A thread calls it for some neighbouring features in turn, unrolled. Each call loads the whole vector, and the
// compiler keeps one of those equal loads. Each call's results wait in registers, and the last call stores them.
#pragma once

#include <cstring>

#include "cuda/common/device.cuh"

namespace fuselab {

// One access of 4, 8 or 16 bytes.
template <int kBytes>
struct alignas(kBytes) Word {
  uint32_t part[kBytes / 4];

  // Loads memory that the kernel does not write. Unlike CUDA's __ldg it is not volatile, so equal loads merge.
  __device__ static Word load_read_only(const Word* from) {
#ifdef __CUDACC__
    Word word;
    uint32_t* v = word.part;
    if constexpr (kBytes == 4) asm("ld.global.nc.b32 %0, [%1];" : "=r"(v[0]) : "l"(from));
    if constexpr (kBytes == 8) asm("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "l"(from));
    if constexpr (kBytes == 16)
      asm("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(from));
    return word;
#else
    return *from;
#endif
  }

  // It is predicated. Given an `if`, the compiler branches, and the work on two rows no longer overlaps.
  __device__ void store_if(bool wanted, Word* to) const {
#ifdef __CUDACC__
#define FUSELAB_STORE_IF(instruction, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction ";}" ::"r"(int{wanted}), "l"(to), __VA_ARGS__)
    if constexpr (kBytes == 4) FUSELAB_STORE_IF("st.global.b32 [%1], %2", "r"(part[0]));
    if constexpr (kBytes == 8) FUSELAB_STORE_IF("st.global.v2.b32 [%1], {%2, %3}", "r"(part[0]), "r"(part[1]));
    if constexpr (kBytes == 16)
      FUSELAB_STORE_IF("st.global.v4.b32 [%1], {%2, %3, %4, %5}", "r"(part[0]), "r"(part[1]), "r"(part[2]),
                       "r"(part[3]));
#else
    if (wanted) *to = *this;
#endif
  }
};

template <class T, int kCount>
struct alignas(at_most(16, kCount * sizeof(T))) Vector {
  using Access = Word<at_most(16, kCount * sizeof(T))>;
  static constexpr int kAccesses = kCount * sizeof(T) / sizeof(Access);
  T value[kCount];

  __device__ __forceinline__ static Vector rounded(const float (&floats)[kCount]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vector.value[i] = T(floats[i]);
    return vector;
  }

  __device__ __forceinline__ static Vector load_read_only(const T* from) {
    Access words[kAccesses];
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) words[i] = Access::load_read_only(reinterpret_cast<const Access*>(from) + i);
    Vector vector;
    memcpy(&vector, words, sizeof(words));
    return vector;
  }

  __device__ __forceinline__ void store_if(bool wanted, T* to) const {
    Access words[kAccesses];
    memcpy(words, this, sizeof(words));
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) words[i].store_if(wanted, reinterpret_cast<Access*>(to) + i);
  }
};

// One further result's values so far. A float holds a value of any type exactly. A gate's z fills two vectors.
template <int kCount>
struct Waiting {
  float vectors[2][kCount];
};

// The place of value `i` of a vector that starts at feature `first`, which is a valid one. The epilogue's tensors must
// be aligned, and a row must be whole vectors. The three functions below stand in for those in traced/epilogue.h.
template <int kCount>
struct VectorPlace : Place {
  int64_t first;
  int i;
  Waiting<kCount>* waiting;  // one for each further result
};

template <class T, int kCount>
__device__ __forceinline__ T load_from(const T* row, VectorPlace<kCount> at, int64_t /*feature*/) {
  return Vector<T, kCount>::load_read_only(row + at.first).value[at.i];
}

template <class T, int kCount>
__device__ __forceinline__ void store_in(T* row, int result, VectorPlace<kCount> at, int64_t /*feature*/, T value) {
  float (&waiting)[kCount] = at.waiting[result].vectors[0];
  waiting[at.i] = value;
  if (at.i == kCount - 1) Vector<T, kCount>::rounded(waiting).store_if(at.inside, row + at.first);
}

template <Gate kGate, class T, int kCount>
__device__ __forceinline__ void store_sides_in(T* row, int result, VectorPlace<kCount> at, int64_t /*feature*/,
                                               int64_t out, T a, T b) {
  auto& waiting = at.waiting[result].vectors;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int place = column_of(kGate, at.i, side, kCount);
    waiting[place / kCount][place % kCount] = side ? b : a;
  }
  if (at.i < kCount - 1) return;
  T* first = row + column_of(kGate, at.first, 0, out);
  Vector<T, kCount>::rounded(waiting[0]).store_if(at.inside, first);
  Vector<T, kCount>::rounded(waiting[1]).store_if(at.inside, first + (kGate == Gate::kHalves ? out : kCount));
}

}  // namespace fuselab
