#pragma once

#include "core/integrand.h"

namespace oc::OC_TARGET {

size_t run_integrate(const IntegralArgs& args, const Launch& launch);

// A question: whether the kernels take this network.
size_t takes_network(const IntegralArgs& args);

}  // namespace oc::OC_TARGET
