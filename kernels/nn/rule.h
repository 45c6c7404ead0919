// The dispatch heuristic: predicts whether our kernel is faster than PyTorch's, by the wall clock, and if not says why.
// The limits come from random shapes, and leave out every region in which some shape lost. docs/results.md has the
// worst case on other random shapes. It is free of torch, so that Python can ask it before anything else is built.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/tuned/partition.h"

namespace fuselab::nn {

// Why PyTorch's kernel is to run, or null if ours is.
using Objection = const char*;

enum class Kernels { kCpu, kHopper, kTriton };

// fuselab/nn/rule.py has these two as well.
struct Product {
  double batch, in, out;
  double matrices = 1;
  double copied = 0;  // values that we must copy or pass over, and PyTorch need not
  bool x_transposed = false, weight_transposed = false;
  bool indirect = false;      // it goes through autograd or a Python operator, which costs the host more
  bool has_epilogue = false;  // we fuse steps that would otherwise be a pass over the output
  bool is_half = false;       // bf16 or fp16, and not fp32

  double flops() const { return 2 * matrices * batch * in * out; }
  double shortest_side() const { return std::min({batch, in, out}); }
  bool is_transposed() const { return x_transposed || weight_transposed; }
};

struct Attention {
  double heads;  // of the whole batch
  double queries, keys, key_depth, value_depth;
  bool has_dropout, mask_wants_gradient;
};

constexpr double kLeastFlopsOnCpu = 4e6, kLeastFlopsOnGpu = 1e9;  // of any product that is ours
constexpr Objection kTooSmall = "too small to repay our start";
constexpr Objection kTooThin = "one of its sides is too short";

// Fitted on an H100 and an H200. Splitting x is a pass of its own, which few features do not repay, and a shallow
// product is mostly epilogue. A transposed x takes two passes.
inline Objection objection_on_hopper(const Product& p) {
  if (p.flops() < (p.indirect ? 5e9 : p.is_transposed() || p.matrices > 1 ? 3e9 : kLeastFlopsOnGpu)) return kTooSmall;
  if (p.shortest_side() >= 128) {  // a side of 128 will do beside long ones
    if (p.matrices > 1 && 1 / p.batch + 1 / p.in + 1 / p.out <= 1. / 75) return nullptr;
    if (p.batch >= 65536 && !p.x_transposed) return nullptr;
  }
  const double fewest_rows = p.x_transposed ? 256 : p.matrices > 1 ? 192 : p.weight_transposed ? 64 : 1;
  return p.in < 192 || p.out < (p.x_transposed ? 256 : 192) || p.batch < fewest_rows ? kTooThin : nullptr;
}

// Fitted on an H200. Our bare product only ties with cuBLAS's, so all our gain is the pass that the epilogue saves.
// That counts for less the deeper the product is, and must outweigh a last wave of tiles that leaves SMs idle.
inline Objection objection_in_a_half_type(const Product& p) {
  if (p.batch * p.out < 1 << 24) return kTooSmall;
  if (p.batch < 512 || p.out < 256 || p.in < 64) return kTooThin;
  if (std::fmod(p.in, 16) || std::fmod(p.out, 16) || p.x_transposed) return "its layout would cost more than we save";
  return p.in > (p.batch < 4096 ? 1024 : 2048) ? "it is so deep that its epilogue would save too little" : nullptr;
}

// It splits the whole weight on every call, which a smaller or flatter product does not repay.
inline Objection objection_with_triton(const Product& p) {
  if (p.flops() < 10e9) return kTooSmall;
  return p.shortest_side() < (p.is_transposed() ? 1024 : 256) ? kTooThin : nullptr;
}

#if defined(__x86_64__)
inline bool has_avx512() { return __builtin_cpu_supports("avx512f"); }
inline bool is_amd() { return __builtin_cpu_is("amd"); }
#else
inline bool has_avx512() { return false; }
inline bool is_amd() { return false; }
#endif

// A thread needs 128 features to repay reading x. Uneven shares, packing the same weight in several threads, and
// padding to a register tile of 6 rows and a vector of features must together waste under a tenth of the time.
inline bool is_shared_evenly(const Product& p, int threads) {
  const Share each = share_of_each(p.batch, p.out, threads);
  const double least = (p.batch + Share::kPackingRows) * p.out / threads;
  const double spent = (std::ceil(each.rows / 6.) * 6 + Share::kPackingRows) * each.features;
  return each.features >= 128 && least >= 0.9 * spent;
}

// Measured on AMD's Zen 4 and Zen 5, where our bare product wins, and on Intel's Xeons. There it only ties with MKL's,
// so all our gain is the pass that an epilogue saves, and that counts for less the deeper the product is.
inline Objection objection_on_cpu(const Product& p, int threads, bool is_amd) {
  if (!is_amd && !p.has_epilogue) return "on this processor we win only with an epilogue to fuse";
  if (p.flops() / p.matrices < (p.has_epilogue ? kLeastFlopsOnCpu : 1e7) * threads) return kTooSmall;
  if (p.in < (p.has_epilogue ? 32 : 128) || p.batch < (is_amd ? 24 : 96)) return kTooThin;
  // A compiler's one pass is all that there is to save in a graph, where a call also costs us more.
  const bool saves_enough = p.indirect ? p.in <= 256 && p.batch * p.out >= 5e5 * threads : p.in <= 1024;
  if (!is_amd && (!saves_enough || p.x_transposed)) return "on this processor its epilogue would save too little";
  return is_shared_evenly(p, threads) ? nullptr : "the threads could not share it evenly";
}

// What holds even under FUSELAB_KERNELS=always.
inline Objection obstacle(const Product& p, Kernels kernels) {
  if (p.matrices < 1 || p.shortest_side() < 1) return "it is empty";
  if (std::max({p.batch, p.in, p.out}) > 1 << 30) return "one of its sides is over 2^30";
  if (p.is_half && kernels != Kernels::kHopper) return "in a half type our GEMM needs a Hopper GPU and nvcc";
  if (p.is_half && (!p.has_epilogue || p.matrices > 1)) return "in a half type we win only with an epilogue to fuse";
  return kernels == Kernels::kTriton && p.matrices > 1 ? "our Triton kernel takes no batches" : nullptr;
}

inline Objection objection(const Product& p, Kernels kernels, int threads) {
  if (p.is_half) return objection_in_a_half_type(p);
  if (kernels == Kernels::kCpu && !has_avx512()) return "without AVX-512, PyTorch's is faster at too many shapes";
  const Objection found = kernels == Kernels::kCpu ? objection_on_cpu(p, threads, is_amd()) : objection_on_hopper(p);
  if (found) return found;
  // Copying one value takes about as long as we save on 1,000 operations.
  if (p.flops() < 2000 * p.copied) return "copying its operands would cost more than we save";
  return kernels == Kernels::kTriton ? objection_with_triton(p) : nullptr;
}

inline Objection obstacle(const Attention& a, Kernels kernels) {
  if (kernels != Kernels::kHopper) return "our attention needs a Hopper GPU and nvcc";
  if (a.has_dropout) return "it has dropout";
  if (a.mask_wants_gradient) return "its mask wants a gradient";
  for (const double depth : {a.key_depth, a.value_depth})
    if (depth < 32 || depth > 128 || std::fmod(depth, 4)) return "its head size is not a multiple of 4 from 32 to 128";
  if (std::min({a.heads, a.queries, a.keys}) < 1) return "it is empty";
  return a.heads * (std::max(a.queries, a.keys) + 128) > 1 << 30 ? "it has over 2^30 rows" : nullptr;
}

// Splitting reads and writes every operand, which only a long enough other side repays.
inline Objection objection(const Attention& a) {
  if (std::min(a.queries, a.keys) < 128 || 1 / a.queries + 1 / a.keys > 1. / 96) return "its sequences are too short";
  return 2 * a.heads * a.queries * a.keys * (a.key_depth + a.value_depth) < 1e9 ? kTooSmall : nullptr;
}

}  // namespace fuselab::nn
