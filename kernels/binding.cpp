// The kernels' binding to torch: it checks tensors, describes them as a Problem and calls a kernel by name.
// Each kernel library is built with its own copy, under the operator namespace TORCH_EXTENSION_NAME.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <map>

#include "problem.h"
#include "stacks.h"

#ifdef USE_CUDA
#include "cuda/common/dense_copy.h"
#include "cuda/current_stream.h"
#endif

namespace fuselab {
namespace {

using at::Tensor;

auto& launchers() {
  static std::map<std::pair<std::string, Model>, Kernel::Launcher> all;
  return all;
}

template <class T = float>
T* data(const char* name, const Tensor& tensor, at::IntArrayRef shape, const Tensor& x) {
  TORCH_CHECK(tensor.sizes() == shape, name, " has shape ", tensor.sizes(), ", not ", shape);
  TORCH_CHECK(tensor.device() == x.device(), name, " is on ", tensor.device(), ", but x is on ", x.device());
  TORCH_CHECK(tensor.is_contiguous(), name, " is not contiguous");
  return tensor.data_ptr<T>();
}

// With `any_layout`, x and the weight may each be the transpose of a contiguous matrix. A gate has two `sides`.
template <class T = float>
ProblemOf<T> describe(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, const Tensor& y,
                      bool any_layout = false, int64_t sides = 1) {
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 2, "x and weight must be matrices");
  TORCH_CHECK(x.numel() > 0 && weight.numel() > 0, "x and weight must not be empty");
  ProblemOf<T> p{{x.size(0), x.size(1), weight.size(0) / sides}};
  const int64_t columns = sides * p.out;
  p.x_transposed = any_layout && !x.is_contiguous();
  p.weight_transposed = any_layout && !weight.is_contiguous();
  p.x = p.x_transposed ? data<T>("x", x.t(), {p.in, p.batch}, x) : data<T>("x", x, {p.batch, p.in}, x);
  p.weight = p.weight_transposed ? data<T>("weight", weight.t(), {p.in, columns}, x)
                                 : data<T>("weight", weight, {columns, p.in}, x);
  p.bias = bias ? data<T>("bias", *bias, {columns}, x) : nullptr;
  p.y = data<T>("y", y, {p.batch, p.out}, x);
  return p;
}

template <class T>
void launch(const std::string& kernel, void (*launcher)(const ProblemOf<T>&), ProblemOf<T>& p, const Tensor& x) {
  const c10::DeviceGuard guard(x.device());
  std::vector<Tensor> scratch;  // torch's allocator orders reuse by stream, so these may go before the work ends
  p.allocate = [&](int64_t bytes) {
    return scratch.emplace_back(at::empty({(bytes + 3) / 4}, x.options().dtype(at::kFloat))).data_ptr();
  };
#ifdef USE_CUDA
  p.stream = current_stream(x);
  launcher(p);
  check_launch(kernel);
#else
  launcher(p);
#endif
}

void run(const std::string& kernel, Model model, Problem& p, const Tensor& x) {
  const auto found = launchers().find({kernel, model});
  TORCH_CHECK(found != launchers().end(), "this library has no kernel '", kernel, "' for this model");
  launch(kernel, found->second, p, x);
}

void linear(std::string kernel, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, Tensor& y) {
  Problem p = describe(x, weight, bias, y, kernel == "tuned");
  run(kernel, p.weight_transposed ? Model::kTransposedWeight : Model::kLinear, p, x);
}

// Returns a stack that the tuned GEMM can read: the same, or a row-major copy. A matrix that repeats is copied once.
Tensor readable_stack(const Tensor& stack) {
  if (layout_of_stack(stack) != Lies::kOtherwise) return stack;
  const Tensor distinct = stack.stride(0) ? stack : stack.slice(0, 0, 1);
#ifdef USE_CUDA
  const c10::DeviceGuard guard(stack.device());
  const int64_t matrix_stride = (stack.size(1) * stack.size(2) + 3) / 4 * 4;
  const Tensor copy = at::empty_strided(distinct.sizes(), {matrix_stride, stack.size(2), 1}, stack.options());
  const auto axis = [&](int dim) { return Axis{copy.size(dim), distinct.stride(dim), copy.stride(dim)}; };
  dense_copy(distinct.const_data_ptr<float>(), copy.data_ptr<float>(), axis(0), axis(1), axis(2), current_stream(copy));
  return copy.expand(stack.sizes());
#else
  return distinct.contiguous().expand(stack.sizes());
#endif
}

// y[i] = x[i] weight[i]^T on the tuned GEMM. x and the weight may have any strides. A CPU takes a matrix at a time.
void batched(const Tensor& x, const Tensor& weight, Tensor& y) {
  TORCH_CHECK(x.dim() == 3 && weight.dim() == 3 && weight.size(0) == x.size(0), "x and weight must be equal stacks");
  TORCH_CHECK(x.numel() > 0 && weight.numel() > 0, "x and weight must not be empty");
  TORCH_CHECK(weight.device() == x.device(), "weight is on ", weight.device(), ", but x is on ", x.device());
  data("y", y, {x.size(0), x.size(1), weight.size(1)}, x);
  const Tensor xs = readable_stack(x), weights = readable_stack(weight);
  // A grid has at most 65,535 blocks along y, and the kernel numbers a launch's rows with an int.
  const int64_t most = x.is_cpu() ? 1 : std::clamp<int64_t>((1 << 30) / std::max(y.size(1), y.size(2)), 1, 65535);
  for (int64_t first = 0; first < x.size(0); first += most) {
    Problem p = describe(xs[first], weights[first], std::nullopt, y[first], true);
    const int matrices = std::min(most, x.size(0) - first);
    if (matrices > 1) p.stack = {matrices, xs.stride(0), weights.stride(0)};
    run("tuned", p.weight_transposed ? Model::kTransposedWeight : Model::kLinear, p, x);
  }
}

void sigmoid_residual(std::string kernel, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                      Tensor& y, double factor) {
  Problem p = describe(x, weight, bias, y);
  p.factor = factor;
  run(kernel, Model::kSigmoidResidual, p, x);
}

void scale_batchnorm(std::string kernel, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                     Tensor& y, const Tensor& scale, const Tensor& gamma, const Tensor& beta, Tensor& running_mean,
                     Tensor& running_var, Tensor& batches_tracked, double momentum, double eps, bool training) {
  Problem p = describe(x, weight, bias, y);
  TORCH_CHECK(!training || p.batch > 1, "BatchNorm needs more than one row in training mode");
  p.norm = {data("scale", scale, {p.out}, x),
            data("gamma", gamma, {p.out}, x),
            data("beta", beta, {p.out}, x),
            data("running_mean", running_mean, {p.out}, x),
            data("running_var", running_var, {p.out}, x),
            data<int64_t>("batches_tracked", batches_tracked, {}, x),
            static_cast<float>(momentum),
            static_cast<float>(eps),
            training};
  run(kernel, Model::kScaleBatchNorm, p, x);
}

// `launcher` is the address of a generated one. The caller, fuselab/compiler/launch.py, knows the tensors' sizes and
// types. torch's half types lie in memory as the launcher's do.
template <class T>
void run_traced(int64_t launcher, ProblemOf<T> p, at::TensorList operands, at::TensorList results, const Tensor& x) {
  std::vector<Tensor> tensors;
  for (const Tensor& operand : operands) tensors.push_back(operand.contiguous());
  tensors.insert(tensors.end(), results.begin(), results.end());
  std::vector<void*> pointers;
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.device() == x.device() && tensor.is_contiguous(), "an epilogue's tensor does not fit");
    pointers.push_back(tensor.data_ptr());
  }
  p.operands = pointers.data(), p.results = pointers.data() + operands.size();
  launch("traced", reinterpret_cast<void (*)(const ProblemOf<T>&)>(launcher), p, x);
}

// Calls `visit` with a value of the tensor's type.
template <class Visit>
void with_type_of(const Tensor& tensor, Visit visit) {
  if (tensor.scalar_type() == at::kBFloat16) return visit(at::BFloat16{});
  if (tensor.scalar_type() == at::kHalf) return visit(at::Half{});
  visit(float{});
}

// Returns y. It allocates that itself, since from Python that would add a tenth to a small product's time on a CPU.
Tensor traced_gemm(int64_t launcher, int64_t sides, const Tensor& x, const Tensor& weight,
                   const std::optional<Tensor>& bias, at::TensorList operands, at::TensorList results) {
  const Tensor y = at::empty({x.size(0), weight.size(0) / sides}, x.options());
  with_type_of(y, [&](auto value) {
    run_traced(launcher, describe<decltype(value)>(x, weight, bias, y, true, sides), operands, results, x);
  });
  return y;
}

// The epilogue as a pass of its own. It finds z in the Problem's x, which may be y.
void traced_pass(int64_t launcher, int64_t sides, const Tensor& z, Tensor& y, at::TensorList operands,
                 at::TensorList results) {
  if (y.numel() == 0) return;  // CUDA refuses a grid of no blocks
  with_type_of(y, [&](auto value) {
    using T = decltype(value);
    ProblemOf<T> p{{y.size(0), sides * y.size(1), y.size(1)}};
    p.x = data<T>("z", z, {p.batch, p.in}, z);
    p.y = data<T>("y", y, y.sizes(), z);
    run_traced(launcher, p, operands, results, z);
  });
}

}  // namespace

Kernel::Kernel(const char* name, Model model, Launcher launcher) { launchers()[{name, model}] = launcher; }

// The extra macros expand their arguments, which torch's own would paste as they stand.
#define DECLARE_OPERATORS(library) TORCH_LIBRARY(library, m)
#define DEFINE_OPERATORS(library, device) TORCH_LIBRARY_IMPL(library, device, m)
#define LINEAR_ARGUMENTS "str kernel, Tensor x, Tensor weight, Tensor? bias, Tensor(a!) y"
#define TRACED_ARGUMENTS "Tensor[] operands, Tensor(b!)[] results"

DECLARE_OPERATORS(TORCH_EXTENSION_NAME) {
  m.def("linear(" LINEAR_ARGUMENTS ") -> ()");
  m.def("batched(Tensor x, Tensor weight, Tensor(a!) y) -> ()");
  m.def("sigmoid_residual(" LINEAR_ARGUMENTS ", float factor) -> ()");
  m.def("scale_batchnorm(" LINEAR_ARGUMENTS
        ", Tensor scale, Tensor gamma, Tensor beta, Tensor(b!) running_mean, Tensor(c!) running_var"
        ", Tensor(d!) batches_tracked, float momentum, float eps, bool training) -> ()");
  m.def("traced_gemm(int launcher, int sides, Tensor x, Tensor weight, Tensor? bias, " TRACED_ARGUMENTS ") -> Tensor");
  m.def("traced_pass(int launcher, int sides, Tensor z, Tensor(a!) y, " TRACED_ARGUMENTS ") -> ()");
}

#ifdef USE_CUDA
DEFINE_OPERATORS(TORCH_EXTENSION_NAME, CUDA) {
#else
DEFINE_OPERATORS(TORCH_EXTENSION_NAME, CPU) {
#endif
  m.impl("linear", &linear);
  m.impl("batched", &batched);
  m.impl("sigmoid_residual", &sigmoid_residual);
  m.impl("scale_batchnorm", &scale_batchnorm);
  m.impl("traced_gemm", &traced_gemm);
  m.impl("traced_pass", &traced_pass);
}

}  // namespace fuselab
