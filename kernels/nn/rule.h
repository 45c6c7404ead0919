// The dispatch heuristic: predicts whether our kernel is faster than PyTorch's for a product, by the wall clock.
// The limits come from random shapes, and leave out every region in which some shape lost. docs/results.md has the
// worst case on other random shapes.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/tuned/partition.h"

namespace fuselab::nn {

struct Product {
  double batch, in, out;
  bool x_transposed, weight_transposed;
  double copied;  // values of operands that we must copy first, because they lie in neither layout
  bool indirect;  // it goes through autograd or a Python operator, which costs the host more

  double flops() const { return 2 * batch * in * out; }
  double shortest_side() const { return std::min({batch, in, out}); }
};

// Copying one value takes about as long as we save on 1,000 operations.
inline bool repays_its_copies(const Product& p) { return p.flops() >= 2000 * p.copied; }

// Fitted on an H100 and an H200. Splitting x is a pass of its own, which few features do not repay, and a shallow
// product is mostly epilogue. A transposed x takes two passes.
inline bool hopper_is_faster(const Product& p) {
  const bool transposed = p.x_transposed || p.weight_transposed;
  return p.flops() >= (p.indirect   ? 5e9
                       : transposed ? 3e9
                                    : 1e9) &&
         p.in >= 192 && p.out >= (p.x_transposed ? 256 : 192) &&
         p.batch >= (p.x_transposed ? 256
                     : transposed   ? 64
                                    : 1) &&
         repays_its_copies(p);
}

// It splits the whole weight on every call, which a smaller or flatter product does not repay.
inline bool triton_is_faster(const Product& p) {
  return p.flops() >= 10e9 && p.shortest_side() >= (p.x_transposed || p.weight_transposed ? 1024 : 256);
}

// Measured on AMD's Zen 4 and Zen 5. On Intel's processors MKL wins at most shapes, and with AVX2 alone at too many.
inline bool cpu_can_be_faster() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// A thread needs 128 features to repay reading x. Uneven shares, packing the same weight in several threads, and
// padding to a register tile of 6 rows and a vector of features must together waste under a tenth of the time.
inline bool cpu_is_faster(const Product& p, int threads) {
  if (!cpu_can_be_faster() || p.flops() < 1e7 * threads || p.in < 128 || p.batch < 24 || !repays_its_copies(p))
    return false;
  const Share each = share_of_each(p.batch, p.out, threads);
  const double least = (p.batch + Share::kPackingRows) * p.out / threads;
  const double spent = (std::ceil(each.rows / 6.) * 6 + Share::kPackingRows) * each.features;
  return each.features >= 128 && least >= 0.9 * spent;
}

}  // namespace fuselab::nn
