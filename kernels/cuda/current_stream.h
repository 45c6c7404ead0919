// Torch's current CUDA stream, for a binding. Its C interface needs none of the headers of a CUDA build of torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <cuda_runtime_api.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace fuselab {

inline void* current_stream(const at::Tensor& tensor) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device(), &stream) == AOTI_TORCH_SUCCESS, "no CUDA stream");
  return stream;
}

inline void check_launch(const std::string& kernel) {
  const cudaError_t error = cudaGetLastError();
  TORCH_CHECK(error == cudaSuccess, "CUDA error in kernel '", kernel, "': ", cudaGetErrorString(error));
}

}  // namespace fuselab
