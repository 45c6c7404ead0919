// PyTorch's attention on our kernels. As in products.h, each function has the arguments of an operator, and returns
// nothing where PyTorch is to compute the result.
#pragma once

#include "nn/linear.h"

namespace fuselab::nn {

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Which of PyTorch's two ways a call stands in for. cuda/attention/attention.h says how they differ.
enum class Like { kFused, kUnfused };

// A dense fp32 tensor of those sizes, whose last stride is 1.
inline bool is_readable(const Tensor& tensor, at::IntArrayRef sizes, c10::Device device) {
  return is_dense_fp32(tensor, device) && tensor.sizes() == sizes && (tensor.stride(-1) == 1 || sizes.back() == 1);
}

// Whether these are [batch, heads, length, depth] tensors that agree. Keys and values have `key_heads` heads.
inline bool operands_fit(const Tensor& query, const Tensor& key, const Tensor& value, int64_t key_heads) {
  const c10::Device device = query.device();
  return device.is_cuda() && is_readable(query, query.sizes(), device) &&
         is_readable(key, {query.size(0), key_heads, key.size(2), query.size(3)}, device) &&
         is_readable(value, {query.size(0), key_heads, key.size(2), value.size(3)}, device);
}

inline bool have_four_dimensions(const Tensor& query, const Tensor& key, const Tensor& value) {
  const auto has = [&](const Tensor& t) { return is_dense_fp32(t, query.device()) && t.dim() == 4; };
  return has(query) && has(key) && has(value);
}

inline const AttentionLibrary* faster_library(const Tensor& query, const Tensor& value, double dropout,
                                              bool mask_wants_gradient) {
  const Setting wanted = setting();
  const auto size = [](const Tensor& t, int dim) { return static_cast<double>(t.size(dim)); };
  const Attention a{size(query, 0) * size(query, 1),
                    size(query, 2),
                    size(value, 2),
                    size(query, 3),
                    size(value, 3),
                    dropout != 0,
                    mask_wants_gradient};
  if (wanted == Setting::kNever || (wanted == Setting::kAuto && objection(a))) return nullptr;
  const std::optional<Kernels> kernels = kernels_of(query.device());
  return kernels && !obstacle(a, *kernels) ? attention_library_of(query.device()) : nullptr;
}

// The library for a call of the memory-efficient operator, in either direction. The mask may be undefined.
inline const AttentionLibrary* library_for(const Tensor& query, const Tensor& key, const Tensor& value,
                                           const Tensor& mask, double dropout, bool mask_wants_gradient) {
  if (!have_four_dimensions(query, key, value) || !operands_fit(query, key, value, query.size(1))) return nullptr;
  const at::DimVector scores{query.size(0), query.size(1), query.size(2), key.size(2)};
  if (mask.defined() && !is_readable(mask, scores, query.device())) return nullptr;
  return faster_library(query, value, dropout, mask_wants_gradient);
}

inline c10::Stack common_arguments(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                                   bool is_causal, std::optional<double> scale, Like like) {
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  const c10::IValue any_mask = mask.defined() ? c10::IValue(mask) : c10::IValue();
  return {query, key, value, any_mask, is_causal, factor, like == Like::kUnfused};
}

// aten::_scaled_dot_product_efficient_attention. A mask's gradient is for the backward pass to refuse.
template <Like kLike>
std::optional<FourTensors> efficient_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                               const std::optional<Tensor>& bias, bool with_logsumexp, double dropout,
                                               bool is_causal, std::optional<double> scale) {
  const Tensor mask = bias.value_or(Tensor());
  const AttentionLibrary* library = library_for(query, key, value, mask, dropout, false);
  if (!library) return {};
  return if_it_fits([&]() -> std::optional<FourTensors> {
    RECORD_FUNCTION("fuselab::attention", std::vector<c10::IValue>({query, key, value}));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::Stack arguments = common_arguments(query, key, value, mask, is_causal, scale, kLike);
    arguments.emplace_back(with_logsumexp);
    const c10::Stack results = call_kernel(library->forward, std::move(arguments));
    return FourTensors{results[0].toTensor(), results[1].toTensor(), results[2].toTensor(), results[3].toTensor()};
  });
}

// aten::_scaled_dot_product_efficient_attention_backward.
template <Like kLike>
std::optional<FourTensors> efficient_attention_backward(const Tensor& grad_output, const Tensor& query,
                                                        const Tensor& key, const Tensor& value, const Tensor& mask,
                                                        const Tensor& output, const Tensor& logsumexp,
                                                        const Tensor& /*seed*/, const Tensor& /*offset*/,
                                                        double dropout, std::array<bool, 4> is_wanted, bool is_causal,
                                                        std::optional<double> scale) {
  const AttentionLibrary* library = library_for(query, key, value, mask, dropout, mask.defined() && is_wanted[3]);
  if (!library || !grad_output.defined() || logsumexp.dim() != 3) return {};
  const c10::Device device = query.device();
  if (!is_readable(output, {query.size(0), query.size(1), query.size(2), value.size(3)}, device) ||
      !is_readable(logsumexp, {query.size(0), query.size(1), logsumexp.size(2)}, device) ||
      logsumexp.size(2) < query.size(2) || !is_dense_fp32(grad_output, device) || grad_output.sizes() != output.sizes())
    return {};
  return if_it_fits([&]() -> std::optional<FourTensors> {
    RECORD_FUNCTION("fuselab::attention_backward", std::vector<c10::IValue>({query, key, value}));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::Stack arguments = common_arguments(query, key, value, mask, is_causal, scale, kLike);
    arguments.insert(arguments.end(), {output, logsumexp, grad_output});
    const c10::Stack results = call_kernel(library->backward, std::move(arguments));
    return FourTensors{results[0].toTensor(), results[1].toTensor(), results[2].toTensor(), Tensor()};
  });
}

// aten::scaled_dot_product_attention, above autograd. PyTorch has no fused fp32 kernel for grouped queries, and would
// store every score. fuselab/nn/attention.py takes those calls to the memory-efficient operator, and so to ours.
inline std::optional<Tensor> grouped_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                               const std::optional<Tensor>& mask, double dropout, bool is_causal,
                                               std::optional<double> scale, bool enable_gqa) {
  if (!enable_gqa || !have_four_dimensions(query, key, value)) return {};
  const c10::Device device = query.device();
  const int64_t heads = query.size(1), key_heads = key.size(1);
  if (!key_heads || key_heads == heads || heads % key_heads || !operands_fit(query, key, value, key_heads)) return {};
  for (const Tensor* operand : {&query, &key, &value})
    if (!is_ordinary(*operand, device)) return {};
  const bool has_mask = mask && mask->defined();
  if (has_mask && (is_causal || !(mask->scalar_type() == at::kBool || is_ordinary(*mask, device)))) return {};
  if (is_intercepted(device) || !at::globalContext().userEnabledMemEfficientSDP()) return {};
  if (!faster_library(query, value, dropout, has_mask && mask->requires_grad())) return {};
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("fuselab::grouped_attention", "");
  return call_kernel(op, {query, key, value, has_mask ? c10::IValue(*mask) : c10::IValue(), is_causal, scale})[0]
      .toTensor();
}

}  // namespace fuselab::nn
