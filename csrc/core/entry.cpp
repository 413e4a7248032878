#include "core/entry.h"

namespace oc::OC_TARGET {

const Kernels kKernels = {run_rows};

}  // namespace oc::OC_TARGET
