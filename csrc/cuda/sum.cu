#include "cuda/sum.cuh"

#include "core/half.h"
#include "cuda/launch.cuh"

namespace oc::cuda {
namespace {

constexpr int kWarps = 16;

// A block takes 32 neighbouring values, and each of its warps every 16th part.
template <class T>
__global__ void sum_kernel(const double* partial, int parts, int count, Array total) {
  double* const sums = reinterpret_cast<double*>(shared_memory);
  const int warp = threadIdx.x / kWarp, at = blockIdx.x * kWarp + threadIdx.x % kWarp;
  double sum = 0;
  for (int64_t part = warp; at < count && part < parts; part += kWarps) {
    sum += partial[part * count + at];
  }
  sums[threadIdx.x] = sum;
  __syncthreads();  // the first warp adds up the others
  if (warp > 0 || at >= count) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarp + threadIdx.x];
  visit<T>(total, [&](auto* data) { put(data + at, sum); });
}

}  // namespace

void sum_parts(const double* partial, int parts, int count, const Array& total,
               const Launch& launch) {
  const Shape shape{ceil_div(count, kWarp), kWarps * kWarp, kWarps * kWarp * sizeof(double)};
  const auto kernel = total.dtype == DType::kFloat64 ? sum_kernel<double> : sum_kernel<float>;
  launch_kernel(kernel, shape, launch, partial, parts, count, total);
}

}  // namespace oc::cuda
