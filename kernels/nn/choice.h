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
  bool cublas_emulates;  // fp32 with bf16 products, if the user asks for that
  c10::OperatorHandle linear, sigmoid_residual, scale_batchnorm;
  std::optional<c10::OperatorHandle> batched;  // Triton has none
};

// The operators of cuda/attention/binding.cpp.
struct AttentionLibrary {
  c10::OperatorHandle forward, backward;
};

// These return the device's library, or null if it has none. It is built and loaded on first use.
const Library* library_of(c10::Device device);
const AttentionLibrary* attention_library_of(c10::Device device);

// Which kernels a device would get. It builds nothing.
std::optional<Kernels> kernels_of(c10::Device device);

enum class Setting { kAuto, kAlways, kNever };

// Reads FUSELAB_KERNELS, as fuselab/nn/rule.py does. It is read for each product, so a program may change it.
inline Setting setting() {
  const char* text = std::getenv("FUSELAB_KERNELS");
  const std::string_view value = text ? text : "";
  if (value.empty() || value == "auto") return Setting::kAuto;
  if (value == "always") return Setting::kAlways;
  TORCH_CHECK_VALUE(value == "never", "FUSELAB_KERNELS must be auto, always or never, not '", value, "'");
  return Setting::kNever;
}

// Dense fp32 on that device, and no subclass, functorch wrapper or lazy negation.
inline bool is_dense_fp32(const Tensor& tensor, c10::Device device) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary{Key::CPU,          Key::CUDA,        Key::ADInplaceOrView, Key::AutogradCPU,
                                          Key::AutogradCUDA, Key::AutocastCPU, Key::AutocastCUDA};
  return kOrdinary.isSupersetOf(tensor.key_set()) && tensor.scalar_type() == at::kFloat && tensor.device() == device;
}

// The same for a call above autograd, where it must be no forward-mode dual either.
inline bool is_ordinary(const Tensor& tensor, c10::Device device) {
  return is_dense_fp32(tensor, device) && !tensor._fw_grad(0).defined();
}

// True under a dispatch mode, a functorch transform, the JIT's tracer or autocast. They act on PyTorch's operators, so
// a call above them must be one.
inline bool is_intercepted(c10::Device device) {
  return !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) ||
         at::autocast::is_autocast_enabled(device.type());
}

inline at::Float32Precision precision_asked_for(c10::Device device) {
  const auto backend = device.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN;
  return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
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

// The library for a product, or null for PyTorch. It does not look at what intercepts operators.
inline const Library* faster_library(const Product& p, c10::Device device) {
  const Setting wanted = setting();
  if (wanted == Setting::kNever || !(device.is_cpu() || device.is_cuda())) return nullptr;
  const auto is_refused = [&](Kernels kernels) {
    return obstacle(p, kernels) || (wanted == Setting::kAuto && objection(p, kernels, at::get_num_threads()));
  };
  // Triton's kernels are refused whatever Hopper's are, so a small product need not ask what the GPU is.
  if (is_refused(device.is_cpu() ? Kernels::kCpu : Kernels::kHopper)) return nullptr;
  const auto precision = precision_asked_for(device);
  const bool may_round = precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
  if (may_round && !p.is_half) return nullptr;
  const std::optional<Kernels> kernels = kernels_of(device);
  const Library* library = kernels && !is_refused(*kernels) ? library_of(device) : nullptr;
  return library && library->cublas_emulates && at::precision2str(precision) == "bfx9" ? nullptr : library;
}

// Describes x W^T, where x has any rank.
inline Product product_of(const Tensor& x, const Tensor& weight) {
  const int64_t in = weight.size(1), out = weight.size(0);
  Product p{static_cast<double>(in ? x.numel() / in : 0), static_cast<double>(in), static_cast<double>(out)};
  p.x_transposed = is_transposed(x);
  p.weight_transposed = is_transposed_weight(weight);
  p.copied = (x.is_contiguous() || p.x_transposed ? 0 : x.numel()) +
             (weight.is_contiguous() || p.weight_transposed ? 0 : weight.numel());
  return p;
}

// Whether autograd would record an operator on these tensors. In inference mode it never does, even under enable_grad.
template <class... Tensors>
bool is_recorded(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && ((tensors.defined() && tensors.requires_grad()) || ...) &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

enum class Epilogue { kNone, kFused };

// The library for a layer's x W^T + bias, or null for PyTorch. Operands that do not fit are PyTorch's too, for its own
// errors.
inline const Library* library_for(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                  Epilogue epilogue = Epilogue::kNone) {
  const c10::Device device = x.device();
  if (!is_ordinary(x, device) || !is_ordinary(weight, device) || x.dim() < 1 || weight.dim() != 2) return nullptr;
  if (x.size(-1) != weight.size(1) || !(device.is_cpu() || device.is_cuda()) || is_intercepted(device)) return nullptr;
  if (bias.defined() && !(is_ordinary(bias, device) && bias.dim() == 1 && bias.size(0) == weight.size(0)))
    return nullptr;
  Product p = product_of(x, weight);
  p.indirect = is_recorded(x, weight, bias);
  p.has_epilogue = epilogue == Epilogue::kFused;
  return faster_library(p, device);
}

}  // namespace fuselab::nn
