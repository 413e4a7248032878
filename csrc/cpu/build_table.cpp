// The table of a `Diagonal`. One thread takes the running sums, which are short.
#include "core/build_table.h"

#include <initializer_list>

#include "core/entry.h"
#include "cpu/integrate.h"

namespace oc::OC_TARGET {
namespace {

struct OneThread {
  static int member() { return 0; }
  static int size() { return 1; }

  template <Direction, class V, class Op>
  static V scan(V, Op, V identity) {
    return identity;
  }
};

// The panels beyond a batch's least and largest logit have no gradient, and are often most of them.
template <class T>
void skip_unreached_panels(IntegralArgs& args) {
  while (args.count > 1 && args.grad.as<T>()[args.count - 1] == 0) --args.count;
  int skipped = 0;
  while (skipped + 1 < args.count && args.grad.as<T>()[skipped] == 0) ++skipped;
  args.count -= skipped;
  for (Array* array : {&args.lower, &args.upper, &args.grad})
    array->data = array->as<T>() + skipped;
}

template <class T>
size_t run(const TableArgs& args, const Launch& launch) {
  Arena arena(launch.scratch);
  const PanelBuffers<T> buffers(arena, args.count);
  if (arena.used() > launch.scratch_bytes) return arena.used();
  const OneThread group;
  const TableBuilder builder(args, buffers, group);
  builder.place_edges();
  IntegralArgs integrals = buffers.integrals(args);
  if (args.grad.data) {
    builder.pull_back();
    skip_unreached_panels<T>(integrals);
  }
  const size_t needed = arena.used() + run_integrate(integrals, arena.rest_of(launch));
  if (!args.grad.data && needed <= launch.scratch_bytes) builder.fill();
  return needed;
}

size_t run_build_table(const TableArgs& args, const Launch& launch) {
  return args.is_double() ? run<double>(args, launch) : run<float>(args, launch);
}

}  // namespace

OC_KERNEL(build_table, TableArgs, run_build_table);
OC_QUESTION(builds_table, IntegralArgs, takes_network);

}  // namespace oc::OC_TARGET
