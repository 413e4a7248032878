// The backends that this build holds and this machine can run.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/args.h"

namespace oc {

// Names and kernels, fastest first.
std::vector<std::pair<std::string, Kernels>> cpu_backends();

// Nothing if this build has no CUDA kernels.
std::optional<Kernels> cuda_kernels();

// Why the CUDA kernels cannot run on a device, or an empty string if they can.
std::string cuda_problem(int device);

}  // namespace oc
