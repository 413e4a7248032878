// The CPU's kernels read a network from one vector, which takes a microsecond or two to fill.
#pragma once

#include "core/arena.h"
#include "core/integrand.h"

namespace oc::OC_TARGET {

template <class T, class Args, class Run>
size_t with_flat_parameters_of(Args args, const Launch& launch, Run run) {
  Arena arena(launch.scratch);
  const int count = Layers(args).count;
  T* const flat = arena.take<T>(count);
  T* const grad = args.sums_parameters ? arena.take<T>(count) : nullptr;
  if (arena.used() > launch.scratch_bytes) return arena.used();

  for_each_tensor<T>(args, args.layers, [&](int start, int end, const T* data, int pitch) {
    for (int i = start; i < end; ++i) flat[i] = data[int64_t{i - start} * pitch];
  });
  args.parameters.data = flat;
  args.grad_parameters.data = grad;
  const size_t needed = arena.used() + run(args, arena.rest_of(launch));
  if (needed > launch.scratch_bytes) return needed;
  for_each_tensor<T>(args, args.grad_layers, [&](int start, int end, T* data, int pitch) {
    for (int i = start; data && i < end; ++i) data[int64_t{i - start} * pitch] = grad[i];
  });
  return needed;
}

// Calls run(args, launch) with `parameters` filled, and hands out what it wrote to
// `grad_parameters`.
template <class Args, class Run>
size_t with_flat_parameters(const Args& args, const Launch& launch, Run run) {
  if (args.is_double()) return with_flat_parameters_of<double>(args, launch, run);
  return with_flat_parameters_of<float>(args, launch, run);
}

}  // namespace oc::OC_TARGET
