// The kernels of a ReLU network that take no matrix product at a node. See core/sweep.h.
#pragma once

#include "core/monotonic.h"
#include "core/sweep.h"
#include "cuda/tuning.cuh"

namespace oc::cuda {

inline bool should_sweep(const NetworkArgs& args, int nodes) {
  // The other kernels pad both layers to the wider one.
  const int padded = args.second_width() ? args.widest() * args.widest() : 0;
  const int products = lesser(nodes, kRunNodes) * padded;
  return !args.tanh && (args.widest() > kMaxHiddenWidth || products >= kLeastSweptProducts);
}

size_t run_sweep(const IntegralArgs& args, const Launch& launch);
size_t run_sweep(const MonotonicArgs& args, const Launch& launch);

}  // namespace oc::cuda
