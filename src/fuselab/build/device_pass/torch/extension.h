// Stands in for torch's header where nvcc compiles for the GPU.
//
// nvcc parses a file twice: for the host, which gets the whole header, and for the GPU. Kernels use neither the Python
// bindings nor the C++ front end, so the second pass gets the tensors alone. Host code that needs more fails to parse
// there, and is then built without this file.
//
// The host's pass must keep the whole header: a file that clashes with it does not build for its author.
#ifdef __CUDA_ARCH__
#include <torch/types.h>
#include <torch/version.h>
#else
#include_next <torch/extension.h>
#endif
