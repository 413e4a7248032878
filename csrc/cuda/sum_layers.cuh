// Adds up the blocks' sums for a network's gradient, and hands them out to its layers.
#pragma once

#include "core/integrand.h"
#include "cuda/launch.cuh"

namespace oc::cuda {

// Where a number of the flat vector lies among the layers' tensors, or among their gradients. That
// is nowhere for a negative index, and in a gradient that is not wanted.
template <class T>
OC_DEVICE T* locate(const NetworkArgs& args, const Array (&tensors)[kNetworkTensors], int index) {
  T* found = nullptr;
  for_each_tensor<T>(args, tensors, [&](int start, int end, T* data, int pitch) {
    if (data && start <= index && index < end) found = data + (index - start) * pitch;
  });
  return found;
}

// A warp adds up at least this many parts, whose loads are in flight together.
constexpr int kPartsAWarp = 8, kMostSummingWarps = 32;

// A block takes 32 neighbouring sums, and each of its warps some of the `parts`. The Order of the
// sums has their `count`, and gives each one's flat_index().
template <class T, class Sum, class Order>
__global__ void __launch_bounds__(kMostSummingWarps* kWarp)
    sum_layers_kernel(NetworkArgs args, Order order, const Sum* partial, int parts) {
  double* const sums = reinterpret_cast<double*>(shared_memory);
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int index = blockIdx.x * kWarp + threadIdx.x % kWarp;
  double sum = 0;
  if (index < order.count) {
#pragma unroll kPartsAWarp
    for (int part = warp; part < parts; part += warps) sum += partial[part * order.count + index];
  }
  sums[threadIdx.x] = sum;
  __syncthreads();  // the first warp adds up the others
  if (warp > 0 || index >= order.count) return;
  OC_NO_UNROLL
  for (int other = 1; other < warps; ++other) sum += sums[other * kWarp + threadIdx.x];
  T* const total = locate<T>(args, args.grad_layers, order.flat_index(index));
  if (total) *total = static_cast<T>(sum);
}

template <class T, class Sum, class Order>
void sum_layers(const NetworkArgs& args, Order order, const Sum* partial, int parts,
                const Launch& launch) {
  const int threads = lesser(ceil_div(parts, kPartsAWarp), kMostSummingWarps) * kWarp;
  const Shape shape{ceil_div(order.count, kWarp), threads, threads * sizeof(double)};
  launch_kernel(sum_layers_kernel<T, Sum, Order>, shape, launch, args, order, partial, parts);
}

}  // namespace oc::cuda
