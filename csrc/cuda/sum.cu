#include "cuda/sum.cuh"

#include "core/half.h"
#include "cuda/launch.cuh"

namespace oc::cuda {
namespace {

constexpr int kWarps = 4;
// The most parts that one launch adds, so that no thread has a long chain of loads.
constexpr int kMostParts = 128;

// Adds the rows of `count` that `size` values make. The last row may be short. A block takes 32
// neighbouring columns, and each of its warps every fourth row. `total` may be the first row.
template <class T>
__global__ void sum_kernel(const double* values, int size, int count, Array total) {
  double* const sums = reinterpret_cast<double*>(shared_memory);
  const int warp = threadIdx.x / kWarp, column = blockIdx.x * kWarp + threadIdx.x % kWarp;
  double sum = 0;
  if (column < count) {
    for (int at = warp * count + column; at < size; at += kWarps * count) sum += values[at];
  }
  sums[threadIdx.x] = sum;
  __syncthreads();  // the first warp adds up the others
  if (warp > 0 || column >= count) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarp + threadIdx.x];
  visit<T>(total, [&](auto* data) { put(data + column, sum); });
}

void add_rows(const double* values, int size, int count, const Array& total, const Launch& launch) {
  const Shape shape{ceil_div(count, kWarp), kWarps * kWarp, kWarps * kWarp * sizeof(double)};
  const auto kernel = total.dtype == DType::kFloat64 ? sum_kernel<double> : sum_kernel<float>;
  launch_kernel(kernel, shape, launch, values, size, count, total);
}

}  // namespace

void sum_parts(double* partial, int parts, int count, const Array& total, const Launch& launch) {
  // Many parts are first folded into a few, in place.
  while (parts > kMostParts) {
    const int fewer = ceil_div(parts, kMostParts);
    add_rows(partial, parts * count, fewer * count, {partial, DType::kFloat64}, launch);
    parts = fewer;
  }
  add_rows(partial, parts * count, count, total, launch);
}

}  // namespace oc::cuda
