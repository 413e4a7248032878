#pragma once

#include <cfenv>

#include "core/arena.h"
#include "core/number.h"
#include "cpu/pages.h"
#include "cpu/tuning.h"

namespace oc::OC_TARGET {

// How many workers should share `tasks` tasks that cover `elements` elements.
inline int count_workers(const Launch& launch, int64_t tasks, int64_t elements) {
  const int64_t useful = lesser(tasks, elements / kElementsPerThread);
  return static_cast<int>(
      greater<int64_t>(1, lesser<int64_t>(lesser(launch.threads, kMaxWorkers), useful)));
}

// Fixed shares make the sums that a worker keeps repeat from run to run. Otherwise a worker that
// has finished its share helps with the others', so that a busy core does not hold up the rest.
enum class Shares { kFixed, kHelped };

// Calls work(worker, first task, end task) until every task is done: once for each worker if the
// shares are fixed. The threads are torch's own OpenMP pool.
template <class Work>
void share_out(int workers, int64_t tasks, Shares kind, Work work) {
  if (workers == 1) return work(0, int64_t{0}, tasks);
  const int pieces = kind == Shares::kFixed ? 1 : kPiecesAShare;
  int taken[kMaxWorkers] = {};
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
    for (int turn = 0; turn < (kind == Shares::kFixed ? 1 : workers); ++turn) {
      const int owner = (worker + turn) % workers;
      for (int piece; (piece = __atomic_fetch_add(taken + owner, 1, __ATOMIC_RELAXED)) < pieces;) {
        const int64_t at = owner * pieces + piece, count = workers * pieces;
        const int64_t first = tasks * at / count, end = tasks * (at + 1) / count;
        if (first < end) work(worker, first, end);
      }
    }
    std::fesetenv(&own);
  }
}

// The workers of one launch, each with its own part of the scratch. Worker(arena, args) must take
// its buffers without touching them, because it is also run to measure them.
template <class Worker, class Args>
class Workers {
 public:
  Workers(const Args& args, const Launch& launch, int64_t tasks, int64_t elements)
      : args_(args), launch_(launch), tasks_(tasks), size_(count_workers(launch, tasks, elements)) {
    Arena measure(nullptr);
    Worker(measure, args);
    each_ = measure.used();
  }

  size_t scratch_bytes() const { return each_ * size_; }
  bool lacks_scratch() const { return scratch_bytes() > launch_.scratch_bytes; }

  // Calls Worker::run(first task, end task) until every task is done.
  void run(Shares kind = Shares::kHelped) const {
    expect_writes(launch_.scratch, scratch_bytes());
    share_out(size_, tasks_, kind,
              [&](int i, int64_t first, int64_t end) { worker(i).run(first, end); });
  }

  // The same, and if `sums`, adds up in a fixed order the sums that the workers have kept.
  void run_and_sum(bool sums) const {
    if (!sums) return run();
    run(Shares::kFixed);
    Worker total = worker(0);
    for (int i = 1; i < size_; ++i) total.add_sums(worker(i));
    total.write_sums();
  }

 private:
  Worker worker(int index) const {
    Arena arena(static_cast<char*>(launch_.scratch) + index * each_);
    return Worker(arena, args_);
  }

  const Args& args_;
  const Launch& launch_;
  int64_t tasks_;
  int size_;
  size_t each_;
};

}  // namespace oc::OC_TARGET
