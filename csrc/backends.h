// The backends that this build holds and this machine can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/args.h"

namespace oc {

// Names and kernels, fastest first.
std::vector<std::pair<std::string, Kernels>> cpu_backends();

}  // namespace oc
