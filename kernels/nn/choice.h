// Decides whether a product runs on our kernels. It falls back to PyTorch whenever a mode, transform or subclass could
// observe the difference.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdlib>
#include <string_view>

#include "nn/rule.h"

namespace fuselab::nn {

using at::Tensor;

// The operators of binding.cpp, or their Triton twins.
struct Library {
  bool is_triton;
  c10::OperatorHandle linear, sigmoid_residual, scale_batchnorm;
};

// Returns the device's library, or null if it has none. It is built and loaded on first use.
const Library* library_of(c10::Device device);

enum class Setting { kAuto, kAlways, kNever };

// Reads FUSELAB_KERNELS, as fuselab/nn/dispatch.py does. It is read for each product, so a program may change it.
inline Setting setting() {
  const char* text = std::getenv("FUSELAB_KERNELS");
  const std::string_view value = text ? text : "";
  if (value.empty() || value == "auto") return Setting::kAuto;
  if (value == "always") return Setting::kAlways;
  TORCH_CHECK_VALUE(value == "never", "FUSELAB_KERNELS must be auto, always or never, not '", value, "'");
  return Setting::kNever;
}

// Dense fp32 on that device, and no subclass, functorch wrapper, lazy negation or forward-mode dual.
inline bool is_ordinary(const Tensor& tensor, c10::Device device) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary{Key::CPU,          Key::CUDA,        Key::ADInplaceOrView, Key::AutogradCPU,
                                          Key::AutogradCUDA, Key::AutocastCPU, Key::AutocastCUDA};
  return kOrdinary.isSupersetOf(tensor.key_set()) && tensor.scalar_type() == at::kFloat && tensor.device() == device &&
         !tensor._fw_grad(0).defined();
}

// True under a dispatch mode, a functorch transform, the JIT's tracer or autocast, or where the user allows TF32 or
// bf16.
inline bool pytorch_is_asked_for(c10::Device device) {
  const auto backend = device.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN;
  const auto precision = at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  return !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) ||
         at::autocast::is_autocast_enabled(device.type()) ||
         (precision != at::Float32Precision::NONE && precision != at::Float32Precision::IEEE);
}

// Whether a matrix is the transpose of a contiguous one, and is not contiguous itself.
inline bool is_transposed(const Tensor& matrix) {
  return matrix.dim() == 2 && !matrix.is_contiguous() && matrix.stride(0) == 1 && matrix.stride(1) == matrix.size(0);
}

// TMA needs the lines of a transposed weight to start on 16-byte boundaries.
inline bool is_transposed_weight(const Tensor& weight) {
  return is_transposed(weight) && (weight.is_cpu() || (weight.size(0) % 4 == 0 &&
                                                       reinterpret_cast<uintptr_t>(weight.const_data_ptr()) % 16 == 0));
}

inline const Library* faster_library(const Product& p, c10::Device device) {
  const Setting wanted = setting();
  if (wanted == Setting::kNever) return nullptr;
  const bool always = wanted == Setting::kAlways;
  if (!(device.is_cpu() || device.is_cuda()) || p.shortest_side() < 1 || std::max({p.batch, p.in, p.out}) > 1 << 30)
    return nullptr;
  if (!always && !(device.is_cpu() ? cpu_is_faster(p, at::get_num_threads()) : hopper_is_faster(p))) return nullptr;
  if (pytorch_is_asked_for(device)) return nullptr;
  const Library* library = library_of(device);
  return library && (always || !library->is_triton || triton_is_faster(p)) ? library : nullptr;
}

// Whether autograd would record an operator on these tensors. In inference mode it never does, even under enable_grad.
template <class... Tensors>
bool is_recorded(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && ((tensors.defined() && tensors.requires_grad()) || ...) &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

// The library for x W^T + bias, or null for PyTorch. Operands that do not fit are PyTorch's too, for its own errors.
inline const Library* library_for(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const c10::Device device = x.device();
  if (!is_ordinary(x, device) || !is_ordinary(weight, device) || x.dim() < 1 || weight.dim() != 2) return nullptr;
  const int64_t in = weight.size(1), out = weight.size(0);
  if (x.size(-1) != in || in == 0) return nullptr;
  if (bias.defined() && !(is_ordinary(bias, device) && bias.dim() == 1 && bias.size(0) == out)) return nullptr;
  Product p{static_cast<double>(x.numel() / in), static_cast<double>(in), static_cast<double>(out)};
  p.x_transposed = is_transposed(x), p.weight_transposed = is_transposed_weight(weight);
  p.copied = (x.is_contiguous() || p.x_transposed ? 0 : x.numel()) +
             (weight.is_contiguous() || p.weight_transposed ? 0 : weight.numel());
  p.indirect = is_recorded(x, weight, bias);
  return faster_library(p, device);
}

}  // namespace fuselab::nn
