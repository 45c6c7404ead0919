#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

void launch(const float* x, const float* weight, float eps, float* y, int rows, int width, cudaStream_t stream);

void run(torch::Tensor x, torch::Tensor norm_weight, double eps, torch::Tensor y) {
  launch(x.data_ptr<float>(), norm_weight.data_ptr<float>(), eps, y.data_ptr<float>(), x.size(0), x.size(1),
         c10::cuda::getCurrentCUDAStream());
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &run); }
