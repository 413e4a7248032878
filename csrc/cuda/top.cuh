#pragma once

#include "core/args.h"

namespace oc::cuda {

// The scratch that run_top needs, found without running it.
size_t top_scratch(const TopArgs& args);

}  // namespace oc::cuda
