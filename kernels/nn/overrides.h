// Puts products.h and attention.h in front of PyTorch's own kernels, for fuselab.nn.enable().
//
// They are registered once and then switched by a flag. Torch's dispatcher takes no lock for a call, so removing a
// kernel could free it under another thread.
#pragma once

#include <ATen/ops/_addmm_activation_ops.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <torch/library.h>

#include <atomic>

#include "nn/attention.h"
#include "nn/products.h"

namespace fuselab::nn {

inline std::atomic<bool> is_enabled = false;

// Torch hands out an operator's kernel only for boxed calls, which would add a tenth to a tiny product. An explicit
// instantiation may name a private member, and so gets at the kernel itself.
const c10::KernelFunction& kernel_in(const c10::SafeKernelFunction& safe);
template <auto kMember>
struct KernelAccess {
  friend const c10::KernelFunction& kernel_in(const c10::SafeKernelFunction& safe) { return safe.*kMember; }
};
template struct KernelAccess<&c10::SafeKernelFunction::kernel_>;

// The argument that an operator writes and returns: `self` if it works in place, and else `out`, the last.
template <class... Arguments>
Tensor& written_among(Arguments&... arguments) {
  constexpr bool kInPlace = !std::is_const_v<std::tuple_element_t<0, std::tuple<Arguments...>>>;
  return std::get<(kInPlace ? 0 : sizeof...(Arguments) - 1)>(std::tie(arguments...));
}

// Makes a kernel that offers each call to `kOurs`, and gives those that it declines to the kernel that was there
// before.
template <auto kOurs, class Result, class... Arguments>
auto offering(c10::OperatorHandle op, c10::KernelFunction before, Result (* /*schema*/)(Arguments...)) {
  return [op, before](c10::DispatchKeySet keys, Arguments... arguments) -> Result {
    if (is_enabled.load(std::memory_order_relaxed)) {
      if constexpr (std::is_reference_v<Result>) {
        if (kOurs(arguments...)) return written_among(arguments...);
      } else {
        if (auto result = kOurs(arguments...)) return *std::move(result);
      }
    }
    return before.call<Result, Arguments...>(op, keys, std::forward<Arguments>(arguments)...);
  };
}

// `key` may be an alias, such as CompositeImplicitAutograd. `device_key` is then one that it stands for.
template <class Operator, auto kOurs>
void put_in_front(torch::Library& library, c10::DispatchKey key, std::optional<c10::DispatchKey> device_key = {}) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Operator::name, Operator::overload_name);
  const c10::SafeKernelFunction before = op.getComputedKernelForDispatchKey(device_key.value_or(key));
  auto kernel = offering<kOurs>(op, kernel_in(before), static_cast<typename Operator::schema*>(nullptr));
  library.impl(c10::toString(op.operator_name()).c_str(), torch::dispatch(key, std::move(kernel)));
}

inline void override_products(torch::Library& library, c10::DispatchKey key) {
  namespace ops = at::_ops;
  put_in_front<ops::mm, Multiply<2>::functional>(library, key);
  put_in_front<ops::mm_out, Multiply<2>::into>(library, key);
  put_in_front<ops::bmm, Multiply<3>::functional>(library, key);
  put_in_front<ops::bmm_out, Multiply<3>::into>(library, key);
  put_in_front<ops::addmm, MultiplyAndAdd<2>::functional>(library, key);
  put_in_front<ops::addmm_out, MultiplyAndAdd<2>::into>(library, key);
  put_in_front<ops::addmm_, MultiplyAndAdd<2>::in_place>(library, key);
  put_in_front<ops::baddbmm, MultiplyAndAdd<3>::functional>(library, key);
  put_in_front<ops::baddbmm_out, MultiplyAndAdd<3>::into>(library, key);
  put_in_front<ops::baddbmm_, MultiplyAndAdd<3>::in_place>(library, key);
  put_in_front<ops::_addmm_activation, addmm_activation>(library, key);
}

inline void override_attention(torch::Library& library) {
  namespace ops = at::_ops;
  using Key = c10::DispatchKey;
  put_in_front<ops::_scaled_dot_product_efficient_attention, efficient_attention<Like::kFused>>(library, Key::CUDA);
  put_in_front<ops::_scaled_dot_product_efficient_attention_backward, efficient_attention_backward<Like::kFused>>(
      library, Key::CUDA);
  put_in_front<ops::scaled_dot_product_attention, grouped_attention>(library, Key::CompositeImplicitAutograd,
                                                                     Key::CUDA);
}

// Call it once. The library is never destroyed, since a thread may still be in a product when the process exits.
inline void register_overrides(bool with_cuda) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } ignore;  // torch's warning that a kernel is overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  override_products(library, c10::DispatchKey::CPU);
  if (!with_cuda) return;
  override_products(library, c10::DispatchKey::CUDA);
  override_attention(library);
}

}  // namespace fuselab::nn
