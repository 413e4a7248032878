#include "cuda/launch.cuh"

namespace oc::cuda {
namespace {

__global__ void nothing() {}

}  // namespace

// Asking about a kernel loads it, which needs a new enough driver and code for this GPU.
const char* problem(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = select_device(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, nothing);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace oc::cuda
