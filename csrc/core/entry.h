// The entry points that every backend defines, in the namespace that OC_TARGET names.
#pragma once

#include "core/args.h"

namespace oc::OC_TARGET {

size_t run_rows(const RowArgs& args, const Launch& launch);
size_t run_top(const TopArgs& args, const Launch& launch);
size_t run_tail(const TailArgs& args, const Launch& launch);
size_t run_lookup(const LookupArgs& args, const Launch& launch);
size_t run_integrate(const IntegralArgs& args, const Launch& launch);

extern const Kernels kKernels;

}  // namespace oc::OC_TARGET
