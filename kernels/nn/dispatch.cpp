// The Python module behind fuselab.nn. Each layer's function returns None where PyTorch is to compute the result.
// They use CPython's fast calling convention, because a small layer has under a microsecond to spare.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "nn/overrides.h"

namespace fuselab::nn {
namespace {

namespace py = pybind11;

py::object imported(const char* module, const char* name) { return py::module_::import(module).attr(name); }

// False if F.linear has been replaced, or a TorchFunctionMode would see it. torch.set_default_device is one that may
// stay.
bool python_is_unchanged() {
  static const py::handle functional = py::module_::import("torch.nn.functional").release();
  if (!PyCFunction_Check(functional.attr("linear").ptr())) return false;
  using Modes = at::impl::PythonTorchFunctionTLS;
  for (int64_t i = 0; i < Modes::stack_len(); ++i)
    if (!py::isinstance(Modes::get_stack_at(i)->ptr(getPyInterpreter()),
                        imported("torch.utils._device", "DeviceContext")))
      return false;
  return true;
}

// The first kCount arguments, if each is exactly a Tensor or a Parameter. The third, the bias, may be None.
template <int kCount>
std::optional<std::array<Tensor, kCount>> tensors_in(PyObject* const* arguments) {
  std::array<Tensor, kCount> tensors;
  for (int i = 0; i < kCount; ++i) {
    if (THPVariable_CheckExact(arguments[i]))
      tensors[i] = THPVariable_Unpack(arguments[i]);
    else if (i != 2 || arguments[i] != Py_None)
      return std::nullopt;
  }
  return tensors;
}

bool is_number(PyObject* object) { return PyFloat_Check(object) || PyLong_Check(object); }

template <class Work>
PyObject* without_the_gil(Work work) {
  if (!python_is_unchanged()) Py_RETURN_NONE;
  Tensor y;
  {
    const py::gil_scoped_release released;
    y = if_it_fits(work);
  }
  return THPVariable_Wrap(std::move(y));  // None if it is undefined
}

// (x, weight, bias)
PyObject* py_linear(PyObject* const* arguments) {
  const auto t = tensors_in<3>(arguments);
  const Library* library = t ? library_for((*t)[0], (*t)[1], (*t)[2]) : nullptr;
  if (!library) Py_RETURN_NONE;
  return without_the_gil([&] { return linear(*library, (*t)[0], (*t)[1], (*t)[2]); });
}

// (x, weight, bias, factor). A fused epilogue does not store what its derivative needs, so autograd gets None.
PyObject* py_sigmoid_residual(PyObject* const* arguments) {
  const auto t = tensors_in<3>(arguments);
  if (!t || !is_number(arguments[3])) Py_RETURN_NONE;
  const Tensor &x = (*t)[0], &weight = (*t)[1], &bias = (*t)[2];
  const Library* library = is_recorded(x, weight, bias) ? nullptr : library_for(x, weight, bias, Epilogue::kFused);
  if (!library) Py_RETURN_NONE;
  const double factor = py::handle(arguments[3]).cast<double>();
  return without_the_gil([&] {
    RECORD_FUNCTION("fuselab::linear_sigmoid_residual", std::vector<c10::IValue>({x, weight}));
    return call(library->sigmoid_residual, at::empty(output_sizes(x, weight), x.options()), as_matrix(x).contiguous(),
                weight.contiguous(), bias, factor);
  });
}

// (x, weight, bias, scale, gamma, beta, running_mean, running_var, batches, momentum, eps, training)
PyObject* py_scale_batchnorm(PyObject* const* arguments) {
  const auto found = tensors_in<9>(arguments);
  if (!found || !is_number(arguments[9]) || !is_number(arguments[10])) Py_RETURN_NONE;
  const std::array<Tensor, 9>& t = *found;
  const Tensor &x = t[0], &weight = t[1], &batches = t[8];
  const Library* library =
      is_recorded(x, weight, t[2], t[3], t[4], t[5]) ? nullptr : library_for(x, weight, t[2], Epilogue::kFused);
  if (!library) Py_RETURN_NONE;
  const double momentum = py::handle(arguments[9]).cast<double>(), eps = py::handle(arguments[10]).cast<double>();
  const bool training = py::handle(arguments[11]).cast<bool>();
  const auto is_per_feature = [&](const Tensor& one) {
    return is_ordinary(one, x.device()) && one.dim() == 1 && one.size(0) == weight.size(0) && one.is_contiguous();
  };
  if (x.dim() != 2 || (training && x.size(0) < 2) || eps <= 0 || !std::all_of(&t[3], &t[8], is_per_feature) ||
      batches.dim() != 0 || batches.scalar_type() != at::kLong || batches.device() != x.device())
    Py_RETURN_NONE;
  return without_the_gil([&] {
    RECORD_FUNCTION("fuselab::linear_scale_batchnorm", std::vector<c10::IValue>({x, weight}));
    return call(library->scale_batchnorm, at::empty(output_sizes(x, weight), x.options()), x.contiguous(),
                weight.contiguous(), t[2], t[3], t[4], t[5], t[6], t[7], batches, momentum, eps, training);
  });
}

// Whether a product with an epilogue, in a compiled graph, is ours at the sizes that it has now.
bool takes_fused(const Tensor& x, const Tensor& weight) {
  Product p = product_of(x, weight);
  p.copied = 0;  // PyTorch's GEMM would be followed by a pass of ours, whatever the layout
  p.indirect = p.has_epilogue = true;
  p.is_half = x.scalar_type() != at::kFloat;
  return !is_intercepted(x.device()) && faster_library(p, x.device());
}

// ATen passes an undefined tensor for no mask, and Python passes None.
template <Like kLike>
std::optional<FourTensors> attention_backward(const Tensor& grad_output, const Tensor& query, const Tensor& key,
                                              const Tensor& value, const std::optional<Tensor>& mask,
                                              const Tensor& output, const Tensor& logsumexp, const Tensor& seed,
                                              const Tensor& offset, double dropout, std::array<bool, 4> is_wanted,
                                              bool is_causal, std::optional<double> scale) {
  return efficient_attention_backward<kLike>(grad_output, query, key, value, mask.value_or(Tensor()), output, logsumexp,
                                             seed, offset, dropout, is_wanted, is_causal, scale);
}

template <PyObject* (*function)(PyObject* const*), int kArguments>
PyMethodDef method(const char* name) {
  const auto checked = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == kArguments, "expected ", kArguments, " arguments");
    return function(arguments);
    END_HANDLE_TH_ERRORS
  };
  return {name, reinterpret_cast<PyCFunction>(checked), METH_FASTCALL};
}

PyMethodDef methods[] = {method<py_linear, 3>("linear"),
                         method<py_sigmoid_residual, 4>("sigmoid_residual"),
                         method<py_scale_batchnorm, 12>("scale_batchnorm"),
                         {}};

// Remembers what `ask` makes of Python's answer for each device. Two threads may both ask, and get the same answer. No
// lock is held meanwhile, since Python needs the GIL.
template <class Answer, class Ask>
const std::optional<Answer>& once_for(c10::Device device, Ask ask) {
  static std::array<std::atomic<const std::optional<Answer>*>, 256> known{};
  auto& slot = known.at(device.is_cpu() ? 0 : 1 + std::max<int>(0, device.index()));
  if (!slot) {
    const py::gil_scoped_acquire held;
    slot = new std::optional<Answer>(ask());
  }
  return *slot.load();
}

c10::OperatorHandle operator_in(const py::handle& name_space, const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow((name_space.cast<std::string>() + "::" + name).c_str(), "");
}

}  // namespace

std::optional<Kernels> kernels_of(c10::Device device) {
  return once_for<Kernels>(device, [&]() -> std::optional<Kernels> {
    const py::object answer = imported("fuselab.nn.rule", "kernels_of")(device);
    if (answer.is_none()) return {};
    return static_cast<Kernels>(answer.cast<int>());
  });
}

const Library* library_of(c10::Device device) {
  const auto& library = once_for<Library>(device, [&]() -> std::optional<Library> {
    const py::object name = imported("fuselab.nn.dispatch", "library_for")(device);
    if (name.is_none()) return {};
    Library found{imported("fuselab.nn.rule", "cublas_emulates")(device).cast<bool>(), operator_in(name, "linear"),
                  operator_in(name, "sigmoid_residual"), operator_in(name, "scale_batchnorm")};
    if (kernels_of(device) != Kernels::kTriton) found.batched = operator_in(name, "batched");
    return found;
  });
  return library ? &*library : nullptr;
}

const AttentionLibrary* attention_library_of(c10::Device device) {
  const auto& library = once_for<AttentionLibrary>(device, [&]() -> std::optional<AttentionLibrary> {
    const py::object name = imported("fuselab.nn.dispatch", "attention_library_for")(device);
    if (name.is_none()) return {};
    return AttentionLibrary{operator_in(name, "forward"), operator_in(name, "backward")};
  });
  return library ? &*library : nullptr;
}

}  // namespace fuselab::nn

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace fuselab::nn;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_the_gil;
  PyModule_AddFunctions(module.ptr(), methods);
  module.def("register_overrides", register_overrides);
  module.def("set_enabled", [](bool enabled) { is_enabled = enabled; });
  module.def("takes_fused", takes_fused);
  module.def("bmm", Multiply<3>::functional, without_the_gil);
  module.def("attention", efficient_attention<Like::kFused>, without_the_gil);
  module.def("attention_backward", attention_backward<Like::kFused>, without_the_gil);
  module.def("attention_like_unfused", efficient_attention<Like::kUnfused>, without_the_gil);
  module.def("attention_like_unfused_backward", attention_backward<Like::kUnfused>, without_the_gil);
}
