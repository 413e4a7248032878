// The entry points that every backend defines, in the namespace that OC_TARGET names.
#pragma once

#include "core/args.h"

namespace oc::OC_TARGET {

size_t run_rows(const RowArgs& args, const Launch& launch);

extern const Kernels kKernels;

}  // namespace oc::OC_TARGET
