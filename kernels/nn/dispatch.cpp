// The Python module behind fuselab.nn. Each layer's function returns None where PyTorch is to compute the result.
// They use CPython's fast calling convention, because a small layer has under a microsecond to spare.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "nn/linear.h"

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
  const Library* library = is_recorded(x, weight, bias) ? nullptr : library_for(x, weight, bias);
  if (!library) Py_RETURN_NONE;
  const double factor = py::handle(arguments[3]).cast<double>();
  return without_the_gil([&] {
    RECORD_FUNCTION("fuselab::linear_sigmoid_residual", std::vector<c10::IValue>({x, weight}));
    return call(library->sigmoid_residual, output_sizes(x, weight), as_matrix(x).contiguous(), weight.contiguous(),
                bias, factor);
  });
}

// (x, weight, bias, scale, gamma, beta, running_mean, running_var, batches, momentum, eps, training)
PyObject* py_scale_batchnorm(PyObject* const* arguments) {
  const auto found = tensors_in<9>(arguments);
  if (!found || !is_number(arguments[9]) || !is_number(arguments[10])) Py_RETURN_NONE;
  const std::array<Tensor, 9>& t = *found;
  const Tensor &x = t[0], &weight = t[1], &batches = t[8];
  const Library* library = is_recorded(x, weight, t[2], t[3], t[4], t[5]) ? nullptr : library_for(x, weight, t[2]);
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
    return call(library->scale_batchnorm, output_sizes(x, weight), x.contiguous(), weight.contiguous(), t[2], t[3],
                t[4], t[5], t[6], t[7], batches, momentum, eps, training);
  });
}

// (device, batch, in, out, x_transposed, weight_transposed), for a graph that is being traced.
PyObject* py_is_faster(PyObject* const* arguments) {
  const auto size = [&](int i) { return py::handle(arguments[i]).cast<double>(); };
  Product p{size(1), size(2), size(3), size(4) != 0, size(5) != 0};
  p.indirect = true;
  return PyBool_FromLong(faster_library(p, py::handle(arguments[0]).cast<c10::Device>()) != nullptr);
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
                         method<py_is_faster, 6>("is_faster"),
                         {}};

}  // namespace

// Two threads may both ask Python, which gives them the same answer. No lock is held meanwhile, since it needs the GIL.
const Library* library_of(c10::Device device) {
  static std::array<std::atomic<const std::optional<Library>*>, 256> known{};
  auto& slot = known.at(device.is_cpu() ? 0 : 1 + std::max<int>(0, device.index()));
  if (!slot) {
    const py::gil_scoped_acquire held;
    const py::object answer = imported("fuselab.nn.dispatch", "library_for")(device);
    const std::string name = answer.is_none() ? "" : answer.cast<std::string>();
    const auto op = [&](const char* one) {
      return c10::Dispatcher::singleton().findSchemaOrThrow((name + one).c_str(), "");
    };
    slot = name.empty() ? new std::optional<Library>()
                        : new std::optional<Library>({name == "fuselab_triton", op("::linear"),
                                                      op("::sigmoid_residual"), op("::scale_batchnorm")});
  }
  return *slot.load() ? &**slot.load() : nullptr;
}

}  // namespace fuselab::nn

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { PyModule_AddFunctions(module.ptr(), fuselab::nn::methods); }
