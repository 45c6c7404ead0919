// ATen's products on our kernels. Each function has the arguments of an operator, and is called below autograd.
// It returns nothing where PyTorch is to compute the result, or to raise its own error.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/gelu.h>

#include "nn/linear.h"
#include "stacks.h"

namespace fuselab::nn {

// beta * addend + alpha * (left @ right), for matrices or for stacks of them.
struct Gemm {
  int64_t rank;
  const Tensor &left, &right;
  const Tensor* addend = nullptr;
  at::Scalar beta = 0, alpha = 1;
};

inline Product product_of_stacks(const Tensor& x, const Tensor& weight) {
  Product p{static_cast<double>(x.size(1)), static_cast<double>(x.size(2)), static_cast<double>(weight.size(1))};
  p.matrices = x.size(0);
  p.x_transposed = layout_of_stack(x) == Lies::kTransposed;
  p.weight_transposed = layout_of_stack(weight) == Lies::kTransposed;
  for (const Tensor* stack : {&x, &weight}) {
    const bool pytorch_copies_it = stack->stride(1) != 1 && stack->stride(2) != 1;
    if (layout_of_stack(*stack) == Lies::kOtherwise && !pytorch_copies_it) p.copied += stack->numel();
  }
  return p;
}

// Whether the operands are ours to take, and of sizes that PyTorch would accept.
inline bool fits(const Gemm& g) {
  const c10::Device device = g.left.device();
  if (g.left.dim() != g.rank || g.right.dim() != g.rank || g.left.size(-1) != g.right.size(-2)) return false;
  if (g.rank == 3 && g.left.size(0) != g.right.size(0)) return false;
  // With an alpha of 0, a BLAS need not look at the operands, and so may lose a NaN.
  if (g.alpha.isComplex() || g.beta.isComplex() || g.alpha.equal(0)) return false;
  return is_dense_fp32(g.left, device) && is_dense_fp32(g.right, device) &&
         (!g.addend || is_dense_fp32(*g.addend, device));
}

// A bound on the rule, which spares a small product the time of making a view of its weight.
inline bool may_be_ours(const Gemm& g) {
  const double least = g.left.is_cpu() ? kLeastFlopsOnCpu : kLeastFlopsOnGpu;
  const bool is_small = g.right.dim() > 0 && 2. * g.left.numel() * g.right.size(-1) < least;
  return !is_small || setting() == Setting::kAlways;
}

inline bool overlaps(const Tensor& one, const Tensor& other) {
  return one.is_alias_of(other) && at::get_overlap_status(one, other) != at::MemOverlapStatus::No;
}

// Computes a product into `out`, or into a new tensor if there is none.
inline std::optional<Tensor> serve(const Gemm& g, const Tensor* out = nullptr) {
  if (!may_be_ours(g) || !fits(g)) return {};
  const c10::Device device = g.left.device();
  at::DimVector sizes(g.left.sizes());
  sizes.back() = g.right.size(-1);
  if (g.addend && !at::is_expandable_to(g.addend->sizes(), sizes)) return {};
  if (out) {
    const bool is_resized = out->sizes() != at::IntArrayRef(sizes);
    if (!is_dense_fp32(*out, device) || (is_resized && (out->numel() || (g.addend && g.addend->is_same(*out)))))
      return {};
    if (!out->is_non_overlapping_and_dense() && at::has_internal_overlap(*out) == at::MemOverlap::Yes) return {};
  }

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor weight = g.right.mT();
  const bool adds = g.addend && !g.beta.equal(0);  // with a beta of 0, a NaN in the addend is ignored
  const bool is_bias = adds && g.rank == 2 && g.addend->dim() == 1 && g.addend->size(0) == sizes.back() &&
                       g.beta.equal(1) && g.alpha.equal(1);
  const bool has_second_pass = (adds && !is_bias) || !g.alpha.equal(1);
  const auto is_read = [&](const Tensor& t) {
    return overlaps(t, g.left) || overlaps(t, g.right) || (adds && overlaps(t, *g.addend));
  };
  const bool goes_straight = out && out->is_contiguous() && !is_read(*out);
  Product p = g.rank == 2 ? product_of(g.left, weight) : product_of_stacks(g.left, weight);
  p.copied += (has_second_pass + (out && !goes_straight)) * p.matrices * p.batch * p.out;
  const Library* library = faster_library(p, device);
  if (!library || (g.rank == 3 && !library->batched)) return {};

  return if_it_fits([&]() -> std::optional<Tensor> {
    if (out && out->numel() == 0) out->resize_(sizes);
    Tensor y = goes_straight ? *out : at::empty(sizes, g.left.options());
    if (g.rank == 2) {
      compute(*library, y, g.left, weight, is_bias ? *g.addend : Tensor());
    } else {
      RECORD_FUNCTION("fuselab::bmm", std::vector<c10::IValue>({g.left, g.right}));
      call_kernel(*library->batched, {g.left, weight, y});
    }
    if (!g.alpha.equal(1)) y.mul_(g.alpha);
    if (adds && !is_bias) y.add_(*g.addend, g.beta);
    return out && !goes_straight ? out->copy_(y) : y;
  });
}

// mm and bmm.
template <int kRank>
struct Multiply {
  static std::optional<Tensor> functional(const Tensor& left, const Tensor& right) {
    return serve({kRank, left, right});
  }
  static bool into(const Tensor& left, const Tensor& right, Tensor& out) {
    return serve({kRank, left, right}, &out).has_value();
  }
};

// addmm and baddbmm.
template <int kRank>
struct MultiplyAndAdd {
  using Scalar = at::Scalar;

  static std::optional<Tensor> functional(const Tensor& addend, const Tensor& left, const Tensor& right,
                                          const Scalar& beta, const Scalar& alpha) {
    return serve({kRank, left, right, &addend, beta, alpha});
  }
  static bool into(const Tensor& addend, const Tensor& left, const Tensor& right, const Scalar& beta,
                   const Scalar& alpha, Tensor& out) {
    return serve({kRank, left, right, &addend, beta, alpha}, &out).has_value();
  }
  static bool in_place(Tensor& addend, const Tensor& left, const Tensor& right, const Scalar& beta,
                       const Scalar& alpha) {
    return into(addend, left, right, beta, alpha, addend);
  }
};

// The feed-forward layer in a Transformer's fast path. On a GPU, PyTorch's has GELU's tanh form.
inline std::optional<Tensor> addmm_activation(const Tensor& addend, const Tensor& left, const Tensor& right,
                                              const at::Scalar& beta, const at::Scalar& alpha, bool use_gelu) {
  std::optional<Tensor> y = serve({2, left, right, &addend, beta, alpha});
  if (y && use_gelu) at::gelu_(*y, y->is_cuda() ? "tanh" : "none");
  if (y && !use_gelu) y->relu_();
  return y;
}

}  // namespace fuselab::nn
