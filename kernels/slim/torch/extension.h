// Stands in for torch/extension.h in a candidate's .cu file; see backends/slim_nvcc.py.
#pragma once

#include <torch/types.h>

// Without torch's casters pybind11 would compile, and then refuse tensors at run time. So including it must fail.
#ifdef PYBIND11_VERSION_MAJOR
#error "pybind11 needs the whole header"
#endif
#pragma GCC poison PYBIND11_VERSION_MAJOR
