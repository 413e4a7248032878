#pragma once

#include "core/integrand.h"

namespace oc::cuda {

size_t run_integrate(const IntegralArgs& args, const Launch& launch);

}  // namespace oc::cuda
