// What a kernel is given, and how it is registered. Shared by every back end, and free of torch.
#pragma once

#include <cstdint>
#include <functional>

// Marks what a generated epilogue's library calls in the library that it is linked to, or offers to Python.
#define FUSELAB_EXPORT __attribute__((visibility("default")))

namespace fuselab {

// A traced epilogue gathers a row's statistics in chunks of up to this many features. Tiles start at multiples of it.
constexpr int kWidestChunk = 16;

// Where in the output a value lies. Past the edge of the output `inside` is false, and `row` is still a valid one.
struct Place {
  int64_t row;
  bool inside;
};

struct Generated {};  // a base of every epilogue that was traced from a model

// kTransposedWeight is kLinear with a weight that is stored [in, out].
enum class Model { kLinear, kTransposedWeight, kSigmoidResidual, kScaleBatchNorm };

// The part of `scale_batchnorm` that follows the Linear layer. Every array has one value a feature.
struct BatchNorm {
  const float *scale, *gamma, *beta;
  float *running_mean, *running_var;
  int64_t* batches_tracked;
  float momentum, eps;
  bool training;
};

// A batched product: that many pairs of x and weight, each a multiple of four values after the last. A stride may be 0.
// The outputs follow each other without a gap.
struct Stack {
  int matrices = 1;
  int64_t x_stride = 0, weight_stride = 0;
};

// One call. Arrays are dense, row-major and aligned to a float, no more. No size is below 1.
// A GEMM writes y from x, weight and bias. An epilogue finds the Linear layer's output in y and works in place.
struct Problem {
  int64_t batch, in, out;
  const float* x;                          // [batch, in]
  const float* weight;                     // [out, in]
  const float* bias;                       // [out], or null
  float* y;                                // [batch, out]
  bool x_transposed, weight_transposed;    // stored [in, batch] or [in, out]; for the tuned Linear only
  Stack stack;                             // for the tuned Linear on a GPU only, without a bias
  float factor;                            // sigmoid_residual only
  BatchNorm norm;                          // scale_batchnorm only
  void *const *operands, *const *results;  // a traced epilogue's further tensors; see traced/epilogue.h
  void* stream;                            // CUDA only
  std::function<void*(int64_t bytes)> allocate;

  // Uninitialised memory on the problem's device, which lasts as long as the call's work.
  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }
};

// Statistics of each feature over consecutive groups of `rows` rows; the last group may be short.
// As in Welford's algorithm, a mean and M2, the sum of squared deviations, merge without the cancellation of E[z^2] -
// E[z]^2.
struct Partials {
  float* mean;  // [groups, out]
  float* m2;    // [groups, out]
  int64_t rows, groups;

  static Partials allocate(const Problem& p, int64_t rows) {
    const int64_t groups = (p.batch + rows - 1) / rows;
    float* memory = p.scratch<float>(2 * groups * p.out);
    return {memory, memory + groups * p.out, rows, groups};
  }
};

// A static Kernel object gives a launcher the name by which a variant's declaration asks for it.
struct Kernel {
  using Launcher = void (*)(const Problem&);
  Kernel(const char* name, Model model, Launcher launcher);
};

}  // namespace fuselab
