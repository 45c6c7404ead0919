// What the attention kernels are given. It is free of torch, and of CUDA.
#pragma once

#include <cstdint>
#include <functional>

namespace fuselab::attention {

// A tensor of [batch, heads, length, depth] whose last stride is 1. It is aligned to a float, no more.
struct Heads {
  float* data;
  int64_t batch_stride, head_stride, row_stride;
  int length, depth;
};

// Which of PyTorch's two ways a call stands in for. They differ in what a NaN or an Inf does.
enum class Like {
  kFused,    // an Inf among the operands acts as a NaN, and a causal mask stops a NaN in a later key
  kUnfused,  // plain IEEE arithmetic, in which a causal mask adds -inf
};

// softmax(scale * query key^T + mask) value. The backward pass reads what the forward pass wrote, and `grad_output`.
struct Attention {
  int batch, heads;
  float scale;
  bool is_causal;  // query i sees keys 0 to i
  Like like;
  Heads query, key, value;
  Heads mask;       // [batch, heads, queries, keys], or null
  Heads output;     // this and the three gradients have rows on 8-byte boundaries
  Heads logsumexp;  // [batch, heads, queries or more, 1], or null if no backward pass will follow
  Heads grad_output, grad_query, grad_key, grad_value;
};

// Where a call runs.
struct Context {
  void* stream;
  std::function<void*(int64_t bytes)> allocate;  // uninitialised, and lasts as long as the call's work
};

void forward(const Attention& attention, const Context& context);
void backward(const Attention& attention, const Context& context);

}  // namespace fuselab::attention
