#pragma once

#include <cfenv>

#include "core/number.h"
#include "cpu/tuning.h"

namespace oc::OC_TARGET {

// How many workers should share `tasks` tasks that cover `elements` elements.
inline int count_workers(const Launch& launch, int64_t tasks, int64_t elements) {
  const int64_t useful = lesser(tasks, elements / kElementsPerThread);
  return static_cast<int>(greater<int64_t>(1, lesser<int64_t>(launch.threads, useful)));
}

// Calls work(worker, first task, end task) for each worker. The shares are fixed, so sums that a
// worker keeps repeat from run to run. The threads are torch's own OpenMP pool.
template <class Work>
void share_out(int workers, int64_t tasks, Work work) {
  if (workers == 1) return work(0, int64_t{0}, tasks);
  // torch.set_flush_denormal reaches only its caller, and a row must not depend on its thread.
  std::fenv_t callers;
  std::fegetenv(&callers);
#ifdef _OPENMP
#pragma omp parallel for num_threads(workers) schedule(static, 1)
#endif
  for (int worker = 0; worker < workers; ++worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    work(worker, tasks * worker / workers, tasks * (worker + 1) / workers);
    std::fesetenv(&own);
  }
}

}  // namespace oc::OC_TARGET
