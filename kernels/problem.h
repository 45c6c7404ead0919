// What a kernel is given, and how it is registered. Shared by every back end, and free of torch.
#pragma once

#include <cstdint>
#include <functional>

// Marks what a generated epilogue's library calls in the library that it is linked to, or offers to Python.
#define FUSELAB_EXPORT __attribute__((visibility("default")))

#ifdef __CUDACC__
#define FUSELAB_HOST_AND_DEVICE __host__ __device__
#else
#define FUSELAB_HOST_AND_DEVICE
#endif

namespace fuselab {

// How many pieces of size b cover a length a.
FUSELAB_HOST_AND_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A traced epilogue gathers a row's statistics in chunks of up to this many features. Tiles start at multiples of it.
constexpr int kWidestChunk = 16;

// Where in the output a value lies. Past the edge of the output `inside` is false, and `row` is still a valid one.
struct Place {
  int64_t row;
  bool inside;
};

// A gate makes each output from two columns of z = x W^T + b, its sides a and b, as SwiGLU's silu(a) * b does.
// So y is half as wide as z. The sides are z's two halves, or its even and its odd columns.
enum class Gate { kNone, kHalves, kInterleaved };

FUSELAB_HOST_AND_DEVICE constexpr int sides_of(Gate gate) { return gate == Gate::kNone ? 1 : 2; }

// The column of z with side 0 or 1 of a feature of y, which has `out` features.
FUSELAB_HOST_AND_DEVICE constexpr int64_t column_of(Gate gate, int64_t feature, int side, int64_t out) {
  return gate == Gate::kInterleaved ? 2 * feature + side : feature + side * out;
}

// The base of an epilogue: what a GEMM asks of its type. An epilogue declares those in which it differs.
struct EpilogueDefaults {
  static constexpr Gate kGate = Gate::kNone;
  static constexpr bool kGathersRows = false;  // it takes statistics of each row
  static constexpr bool kStatistics = false;   // it wants each feature's mean and M2 over the batch
  static constexpr bool kNormalises = false;   // and goes on from those, as BatchNorm does
  static constexpr bool kShort = false;        // it is a few instructions, so a GEMM may unroll it
  static constexpr int kResults = 0;           // tensors that it writes beside y

  bool has_aligned_tensors() const { return true; }  // its own all start on 16-byte boundaries
};

// An epilogue that normalises has a short second half, which turns the values of the first into y:
//   factors_of(feature)(mean, m2)   returns the `Factors`, all that the feature's rows have in common
//   normalise(value, factors)       returns the value for y
//   tracker_of(feature)(mean, m2)   updates the buffers. It is called exactly once for each feature
// `factors_of` and `tracker_of` load the feature's parameters, so a GPU calls them before it has the statistics.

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

// What a kernel is told of a call, whatever the type of its values. No size is below 1.
struct Call {
  int64_t batch, in, out;
  void *const *operands, *const *results;  // a traced epilogue's further tensors; see traced/epilogue.h
  void* stream;                            // CUDA only
  std::function<void*(int64_t bytes)> allocate;

  // Uninitialised memory on the call's device, which lasts as long as its work.
  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }
};

// A call with its arrays, which are dense, row-major and aligned to one value, no more.
// A GEMM writes y from x, weight and bias. An epilogue finds the Linear layer's output in y and works in place.
template <class T>
struct ProblemOf : Call {
  const T* x;                            // [batch, in]
  const T* weight;                       // [out, in], and for a gate [2 * out, in]
  const T* bias;                         // a value for each row of the weight, or null
  T* y;                                  // [batch, out]
  bool x_transposed, weight_transposed;  // stored [in, batch] or [in, out]; for the tuned Linear only
  Stack stack;                           // for the tuned Linear on a GPU only, without a bias
  float factor;                          // sigmoid_residual only
  BatchNorm norm;                        // scale_batchnorm only
};

using Problem = ProblemOf<float>;  // only traced epilogues have other types

// Statistics of each feature over consecutive groups of `rows` rows; the last group may be short.
// As in Welford's algorithm, a mean and M2, the sum of squared deviations, merge without the cancellation of E[z^2] -
// E[z]^2.
struct Partials {
  float* mean;  // [groups, out]
  float* m2;    // [groups, out]
  int64_t rows, groups;

  static Partials allocate(const Call& p, int64_t rows) {
    const int64_t groups = ceil_div(p.batch, rows);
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
