// The table of a `Diagonal`. One block prepares the panels, integrate.cu takes their integrals, and
// on the way forward one block adds those up.
#include "core/build_table.h"
#include "core/entry.h"
#include "cuda/group.cuh"
#include "cuda/integrate.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kWideThreads)
    prepare_panels_kernel(TableArgs args, PanelBuffers<T> buffers) {
  Arena shared(shared_memory);
  const BlockGroup group(shared, kWideThreads);
  const TableBuilder<T, BlockGroup> builder(args, buffers, group);
  builder.place_edges();
  if (args.grad.data) builder.pull_back();
}

template <class T>
__global__ void __launch_bounds__(kWideThreads)
    fill_table_kernel(TableArgs args, PanelBuffers<T> buffers) {
  Arena shared(shared_memory);
  const BlockGroup group(shared, kWideThreads);
  TableBuilder<T, BlockGroup>(args, buffers, group).fill();
}

template <class T>
size_t run(const TableArgs& args, const Launch& launch) {
  Arena arena(launch.scratch);
  const PanelBuffers<T> buffers(arena, args.count);
  const IntegralArgs integrals = buffers.integrals(args);
  // Given no scratch, the backward pass only says what its sums need. The forward pass needs none.
  const size_t for_sums = args.sums_parameters ? run_integrate(integrals, Launch{}) : 0;
  const size_t needed = arena.used() + for_sums;
  if (needed > launch.scratch_bytes) return needed;

  const Shape block{1, kWideThreads, shared_bytes<BlockGroup>(kWideThreads)};
  launch_kernel(prepare_panels_kernel<T>, block, launch, args, buffers);
  run_integrate(integrals, arena.rest_of(launch));
  if (!args.grad.data) launch_kernel(fill_table_kernel<T>, block, launch, args, buffers);
  return needed;
}

size_t run_build_table(const TableArgs& args, const Launch& launch) {
  return args.is_double() ? run<double>(args, launch) : run<float>(args, launch);
}

// A wider network is swept, which takes one more launch and scratch of its own.
size_t builds_table(const IntegralArgs& args) {
  return !args.third_width() && args.widest() <= kMaxHiddenWidth;
}

}  // namespace

OC_KERNEL(build_table, TableArgs, run_build_table);
OC_QUESTION(builds_table, IntegralArgs, builds_table);

}  // namespace oc::cuda
