// The kernels of a ReLU network that take no matrix product at a node. See core/sweep.h.
#pragma once

#include "core/monotonic.h"
#include "core/sweep.h"

namespace oc::OC_TARGET {

// A sweep pays for each unit of the first layer, and saves that unit's product at every node. With
// a narrow first layer, or fewer such products, the dense kernel is faster.
constexpr int kLeastSweptWidth = 24, kLeastSweptProducts = 1280;

inline bool should_sweep(const NetworkArgs& args, int nodes) {
  return !args.tanh && greater(args.first_width(), args.third_width()) >= kLeastSweptWidth &&
         lesser(nodes, kRunNodes) * args.second_width() >= kLeastSweptProducts;
}

size_t run_sweep(const IntegralArgs& args, const Launch& launch);
size_t run_sweep(const MonotonicArgs& args, const Launch& launch);

}  // namespace oc::OC_TARGET
