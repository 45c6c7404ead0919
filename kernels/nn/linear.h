// The Linear layer on our kernels, with its derivatives. It has its own, and not PyTorch's over products.h, because
// `accelerate` changes single layers: PyTorch's backward pass would not say which layer a product belongs to.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>

#include "nn/choice.h"

namespace fuselab::nn {

inline Tensor as_matrix(const Tensor& x) { return x.dim() == 2 ? x : x.reshape({-1, x.size(-1)}); }

inline at::DimVector output_sizes(const Tensor& x, const Tensor& weight) {
  at::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  return sizes;
}

// Returns what `work` makes, or an empty result if it runs out of memory. Our kernels need a workspace and may copy an
// operand, so PyTorch's can still fit. They allocate all that before they change a buffer.
template <class Work>
auto if_it_fits(Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const c10::OutOfMemoryError&) {
    return {};
  } catch (const c10::Error& error) {
    // The CPU's allocator has no exception of its own.
    if (error.msg().find("DefaultCPUAllocator") == std::string::npos) throw;
    return {};
  }
}

// Calls an operator of a kernel library, and returns its results.
inline c10::Stack call_kernel(const c10::OperatorHandle& op, c10::Stack arguments) {
  at::internal::lazy_init_num_threads();  // or a new thread would ignore torch.set_num_threads
  op.callBoxed(arguments);
  return arguments;
}

// Calls one of the layers of binding.cpp, and returns `y`, which it has written.
template <class... Rest>
Tensor call(const c10::OperatorHandle& op, const Tensor& y, const Tensor& x, const Tensor& weight, const Tensor& bias,
            const Rest&... rest) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::IValue dense_bias = bias.defined() ? c10::IValue(bias.contiguous()) : c10::IValue();
  const c10::Stack results = call_kernel(op, {"tuned", x, weight, dense_bias, as_matrix(y), rest...});
  // Triton's operators are Python functions, which return false in place of raising this.
  TORCH_CHECK_WITH(OutOfMemoryError, results.empty() || results.front().toBool(), "no memory for the workspace");
  return y;
}

inline Tensor compute(const Library& library, const Tensor& y, const Tensor& x, const Tensor& weight,
                      const Tensor& bias) {
  RECORD_FUNCTION("fuselab::linear", std::vector<c10::IValue>({x, weight}));
  return call(library.linear, y, is_transposed(x) ? x : x.contiguous(),
              is_transposed_weight(weight) ? weight : weight.contiguous(), bias);
}

Tensor linear(const Library& library, const Tensor& x, const Tensor& weight, const Tensor& bias);

// x W^T for the backward pass. It is differentiable, and is PyTorch's for a batched or a dual gradient.
inline Tensor product(const Tensor& x, const Tensor& weight) {
  const Library* library = library_for(x, weight, {});
  const Tensor y = library ? if_it_fits([&] { return linear(*library, x, weight, {}); }) : Tensor();
  return y.defined() ? y : at::mm(x, weight.t());
}

// Returns the gradient in a layout that our kernels read, so that the two products do not each copy it.
inline Tensor readable(const Tensor& grad) {
  if (!is_ordinary(grad, grad.device()) || is_transposed(grad)) return grad;
  const Tensor dense = if_it_fits([&] { return grad.contiguous(); });
  return dense.defined() ? dense : grad;
}

// x w + bias, where w is the transposed weight. It saves the tensors that PyTorch's addmm or mm would, in their order:
// a checkpoint can then be computed by one kernel and recomputed by the other.
struct LinearFunction : torch::autograd::Function<LinearFunction> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensor forward(Context* context, const Tensor& x, const Tensor& w, const std::optional<Tensor>& bias,
                        const Library* library, at::IntArrayRef sizes, bool as_addmm) {
    context->set_materialize_grads(false);
    Tensors saved{w.requires_grad() ? x : Tensor(), x.requires_grad() ? w : Tensor()};
    context->save_for_backward(as_addmm ? saved : Tensors{saved[1], saved[0]});
    context->saved_data["as_addmm"] = as_addmm, context->saved_data["has_bias"] = bias.has_value();
    return compute(*library, at::empty(sizes, x.options()), x, w.t(), bias.value_or(Tensor()));
  }

  static Tensors backward(Context* context, const Tensors& outputs) {
    const Tensors saved = context->get_saved_variables();
    const bool as_addmm = context->saved_data["as_addmm"].toBool();
    const Tensor &x = saved[!as_addmm], &w = saved[as_addmm];
    Tensors grads(6);
    if (!outputs[0].defined()) return grads;  // not zeros: an optimiser skips a parameter that has no gradient
    const Tensor grad = readable(as_matrix(outputs[0]));
    if (context->needs_input_grad(0)) grads[0] = product(grad, w);
    if (context->needs_input_grad(1)) grads[1] = product(grad.t(), x.t()).t();
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) grads[2] = grad.sum(0);
    return grads;
  }
};

inline Tensor linear(const Library& library, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const at::DimVector sizes = output_sizes(x, weight);
  if (!is_recorded(x, weight, bias)) return compute(library, at::empty(sizes, x.options()), as_matrix(x), weight, bias);
  const bool as_addmm = bias.defined() && (x.dim() == 2 || x.is_contiguous());
  return LinearFunction::apply(as_matrix(x), weight.t(), bias.defined() ? std::optional(bias) : std::nullopt, &library,
                               at::IntArrayRef(sizes), as_addmm);
}

}  // namespace fuselab::nn
