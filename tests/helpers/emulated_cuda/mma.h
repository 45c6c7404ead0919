// wmma on a CPU. A warp's first lane holds each whole fragment, and stops at what CUDA's guide forbids.
#pragma once

#include <cuda_runtime.h>

#include <cassert>
#include <type_traits>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

constexpr int kSide = 16;

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct fragment {
  static_assert(kM == kSide && kN == kSide && kK == kSide);
  float at[kSide][kSide];
};

// Calls `visit` for each place in a fragment, in one lane of the warp.
template <class Visit>
void for_each_place(Visit visit) {
  if (threadIdx.x % 32 == 0)
    for (int i = 0; i < kSide * kSide; ++i) visit(i / kSide, i % kSide);
}

template <class T>
void check(const T* memory, unsigned pitch) {
  assert(reinterpret_cast<uintptr_t>(memory) % 32 == 0 && pitch * sizeof(T) % 16 == 0);
}

template <class Fragment>
void fill_fragment(Fragment& f, float value) {
  for_each_place([&](int row, int column) { f.at[row][column] = value; });
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, kSide, kSide, kSide, T, Layout>& f, const T* from, unsigned pitch) {
  check(from, pitch);
  for_each_place([&](int row, int column) {
    f.at[row][column] = from[std::is_same_v<Layout, row_major> ? row * pitch + column : column * pitch + row];
  });
}

template <class Sums>
void store_matrix_sync(float* to, const Sums& f, unsigned pitch, layout_t) {
  check(to, pitch);
  for_each_place([&](int row, int column) { to[row * pitch + column] = f.at[row][column]; });
}

template <class Sums, class A, class B>
void mma_sync(Sums& d, const A& a, const B& b, const Sums& c) {
  for_each_place([&](int row, int column) {
    float sum = c.at[row][column];
    for (int k = 0; k < kSide; ++k) sum += a.at[row][k] * b.at[k][column];
    d.at[row][column] = sum;
  });
}

}  // namespace nvcuda::wmma
