#include "core/entry.h"

namespace oc::OC_TARGET {

const Kernels kKernels = {run_rows, run_top, run_tail, run_lookup, run_integrate};

}  // namespace oc::OC_TARGET
