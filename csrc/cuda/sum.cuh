#pragma once

#include "core/args.h"

namespace oc::cuda {

// Adds up `parts` partial sums of `count` values each into the dense `total`, in a fixed order.
void sum_parts(const double* partial, int parts, int count, const Array& total,
               const Launch& launch);

}  // namespace oc::cuda
