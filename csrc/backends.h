// The backends that this build holds and this machine can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/entry.h"

namespace oc {

using Kernels = std::vector<const Kernel*>;

// Names and kernels, fastest first.
std::vector<std::pair<std::string, Kernels>> cpu_backends();

// Empty if this build has no CUDA kernels.
Kernels cuda_kernels();

// Why the CUDA kernels cannot run on a device, or an empty string if they can.
std::string cuda_problem(int device);

}  // namespace oc
