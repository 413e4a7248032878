#pragma once

#include "core/number.h"
#include "cuda/tuning.cuh"

namespace oc::cuda {

// How many of the `wanted` partial sums, of `count` values each, to keep at once.
template <class Sum = double>
int summing_parts(int64_t wanted, int count) {
  return static_cast<int>(lesser<int64_t>(wanted, kSummingBytes / sizeof(Sum) / count + 1));
}

// Adds up `parts` partial sums of `count` values each into the dense `total`, in a fixed order. It
// may overwrite them.
void sum_parts(double* partial, int parts, int count, const Array& total, const Launch& launch);

}  // namespace oc::cuda
