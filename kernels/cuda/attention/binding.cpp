// Attention's binding to torch. Its results are laid out as those of PyTorch's memory-efficient kernel, so that
// either's backward pass can follow either's forward pass. nn/attention.h has checked the arguments.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "cuda/attention/attention.h"
#include "cuda/current_stream.h"

namespace fuselab::attention {
namespace {

using at::Tensor;

Heads heads_of(const Tensor& t) {
  float* data = const_cast<float*>(t.const_data_ptr<float>());  // mutable_data_ptr would copy a lazy clone
  return {data, t.stride(0), t.stride(1), t.stride(2), static_cast<int>(t.size(2)), static_cast<int>(t.size(3))};
}

// A [batch, heads, length, depth] tensor that lies as [batch, length, heads, depth].
Tensor empty_heads(const Tensor& like, int64_t depth) {
  return at::empty({like.size(0), like.size(2), like.size(1), depth}, like.options()).transpose(1, 2);
}

Attention describe(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                   bool is_causal, double scale, bool like_unfused) {
  Attention a{static_cast<int>(query.size(0)), static_cast<int>(query.size(1)), static_cast<float>(scale), is_causal};
  a.like = like_unfused ? Like::kUnfused : Like::kFused;
  a.query = heads_of(query);
  a.key = heads_of(key);
  a.value = heads_of(value);
  if (mask) a.mask = heads_of(*mask);
  return a;
}

void launch(void (*pass)(const Attention&, const Context&), const Attention& attention, const Tensor& query) {
  std::vector<Tensor> scratch;  // torch's allocator orders reuse by stream, so these may go before the work ends
  const auto allocate = [&](int64_t bytes) {
    return scratch.emplace_back(at::empty({(bytes + 3) / 4}, query.options())).data_ptr();
  };
  pass(attention, {current_stream(query), allocate});
  check_launch("attention");
}

// Stands for dropout's seed or offset. PyTorch's lie on the GPU only while a graph is captured.
Tensor unused_random_state(const Tensor& query) {
  cudaStreamCaptureStatus status;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(current_stream(query)), &status);
  return at::empty({}, at::dtype(at::kLong).device(status == cudaStreamCaptureStatusNone ? at::kCPU : query.device()));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> forward_operator(const Tensor& query, const Tensor& key, const Tensor& value,
                                                            const std::optional<Tensor>& mask, bool is_causal,
                                                            double scale, bool like_unfused, bool with_logsumexp) {
  const c10::DeviceGuard guard(query.device());
  const int64_t padded_length = with_logsumexp ? (query.size(2) + 31) / 32 * 32 : 0;
  const Tensor output = empty_heads(query, value.size(3));
  const Tensor logsumexp = at::empty({query.size(0), query.size(1), padded_length}, query.options());
  Attention a = describe(query, key, value, mask, is_causal, scale, like_unfused);
  a.output = heads_of(output);
  if (with_logsumexp) a.logsumexp = heads_of(logsumexp.unsqueeze(3));
  launch(forward, a, query);
  return {output, logsumexp, unused_random_state(query), unused_random_state(query)};
}

std::tuple<Tensor, Tensor, Tensor> backward_operator(const Tensor& query, const Tensor& key, const Tensor& value,
                                                     const std::optional<Tensor>& mask, bool is_causal, double scale,
                                                     bool like_unfused, const Tensor& output, const Tensor& logsumexp,
                                                     const Tensor& grad_output) {
  const c10::DeviceGuard guard(query.device());
  const Tensor upstream = grad_output.stride(3) == 1 ? grad_output : grad_output.contiguous();
  const Tensor grad_query = empty_heads(query, query.size(3));
  const Tensor grad_key = empty_heads(key, key.size(3));
  const Tensor grad_value = empty_heads(value, value.size(3));
  Attention a = describe(query, key, value, mask, is_causal, scale, like_unfused);
  a.output = heads_of(output);
  a.logsumexp = heads_of(logsumexp.unsqueeze(3));
  a.grad_output = heads_of(upstream);
  a.grad_query = heads_of(grad_query);
  a.grad_key = heads_of(grad_key);
  a.grad_value = heads_of(grad_value);
  launch(backward, a, query);
  return {grad_query, grad_key, grad_value};
}

}  // namespace

// The extra macro expands its argument, which torch's own would paste as it stands.
#define DEFINE_OPERATORS(library) TORCH_LIBRARY(library, m)

DEFINE_OPERATORS(TORCH_EXTENSION_NAME) {
  m.def("forward", &forward_operator);
  m.def("backward", &backward_operator);
}

}  // namespace fuselab::attention
