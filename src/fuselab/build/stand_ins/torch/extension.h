// Stands in for torch's header where nvcc builds a candidate ahead.
//
// Kernels and their launchers use neither the Python bindings nor the C++ front end, so they get the tensors alone.
#pragma once
#include <Python.h>
#include <torch/types.h>
#include <torch/version.h>

// Without torch's casters, a binding of tensors would compile and then fail when it is called. So it must not compile.
#ifdef PYBIND11_VERSION_MAJOR
#error "a file with bindings needs torch's own header"
#endif
#pragma GCC poison pybind11 PYBIND11_MODULE
