// The elementwise maps work on runs of the flat tensor. This shares the runs out, and gives each
// element a number of its row's. Both functions that spread write up to a vector past the run.
#pragma once

#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace oc::OC_TARGET {

// The elements of a task.
constexpr int kRun = 1024;

template <class Worker>
size_t share_runs(const LookupArgs& args, const Launch& launch) {
  const Workers<Worker, LookupArgs> workers(args, launch, ceil_div<int64_t>(args.count(), kRun),
                                            args.count() / kLightWork);
  if (workers.lacks_scratch()) return workers.scratch_bytes();
  expect_writes(args.out.data, args.count() * element_size(args.out.dtype));
  workers.run_and_sum(args.grad_table.data);
  return workers.scratch_bytes();
}

// For rows along the last axis. `by_row` starts with the row of the run's first element.
template <class T>
void spread_over_rows(int64_t width, int64_t at, int count, const T* by_row, T* spread) {
  for (int64_t i = 0, end = width - at % width; i < count; i = end, end += width) {
    const Vec<T> value = splat<Vec<T>>(*by_row++);
    for (; i < lesser<int64_t>(end, count); i += kLanes<T>) store(spread + i, value);
  }
}

template <class T>
void spread_tops(const LookupArgs& args, int64_t at, int count, T* tops) {
  const int64_t inner = args.inner, width = args.width;
  const T* const top = args.top.as<T>();
  if (inner == 1) return spread_over_rows(width, at, count, top + at / width, tops);
  for (int64_t i = 0, line = at / inner, column = at % inner; i < count; ++line, column = 0) {
    const int64_t size = lesser(inner - column, count - i);
    memcpy(tops + i, top + line / width * inner + column, size * sizeof(T));
    i += size;
  }
}

}  // namespace oc::OC_TARGET
