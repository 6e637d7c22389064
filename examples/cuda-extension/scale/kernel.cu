#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

__global__ void multiply(float* values, float factor, int64_t count) {
    const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (index < count) values[index] *= factor;
}

at::Tensor scale(const at::Tensor& input, double factor) {
    TORCH_CHECK(input.is_cuda() && input.numel() > 0, "scale takes a tensor with values on a GPU");
    at::Tensor result = input.clone(at::MemoryFormat::Contiguous);
    const int64_t count = result.numel();
    multiply<<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(result.data_ptr<float>(), factor, count);
    return result;
}

TORCH_LIBRARY(scale, library) { library.def("scale", &scale); }
