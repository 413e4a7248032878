// The kernels of a ReLU network that take no matrix product at a node. See core/sweep.h.
#pragma once

#include "core/monotonic.h"
#include "core/sweep.h"
#include "cuda/tuning.cuh"

namespace oc::cuda {

inline bool should_sweep(const NetworkArgs& args, int nodes) {
  const int products = lesser(nodes, kRunNodes) * args.first_width() * args.second_width();
  return !args.tanh && (args.widest() > kMaxHiddenWidth || products >= kLeastSweptProducts);
}

size_t run_sweep(const IntegralArgs& args, const Launch& launch);
size_t run_sweep(const MonotonicArgs& args, const Launch& launch);

}  // namespace oc::cuda
