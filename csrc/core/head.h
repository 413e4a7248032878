// The second call of a module with a head: walk the head as a short row, and continue with the
// tail.
#pragma once

#include "core/arena.h"
#include "core/half.h"
#include "core/module.h"
#include "core/steps.h"

namespace oc {

// `indices` is the result of TopArgs. `m` holds the slope below each rank, so the last is the
// tail's. `order` carries the head's order, as RowArgs describes it, to the backward pass.
struct HeadArgs {
  int64_t rows;
  int width, k;
  Formula formula;
  Array x, indices, m, order, grad, out, grad_m;
  OC_FIELDS(rows, width, k, formula.softplus, formula.zero_top, x, indices, m, order, grad, out,
            grad_m)
};

// What the steps hand to each other, and the two small ones, which take one rank of one row.
template <class T>
struct Head {
  OC_INLINE Head(Arena& arena, const HeadArgs& given) : args(given) {
    const size_t rows = args.rows, ranks = rows * args.k;
    values = arena.take<T>(ranks), grad_values = arena.take<T>(ranks);
    heights = arena.take<T>(ranks);
    slope = arena.take<T>(rows), grad_slope = arena.take<T>(rows);
    edge = arena.take<T>(rows), grad_edge = arena.take<T>(rows);
  }

  OC_INLINE Activated<T> tail_slope(int64_t at) const {
    const T m = centred(args.formula, args.m.as<T>()[at]);
    return args.formula.softplus ? softplus(m) : Activated<T>{m, 1};
  }

  template <class Stored>
  OC_INLINE void gather(const Stored* x, int64_t row, int rank) const {
    const int64_t at = row * args.k + rank;
    values[at] = convert<T>(x[head_offset(args.indices, args.width, args.k, row, rank)]);
    if (rank == args.k - 1) edge[row] = values[at], slope[row] = tail_slope(at).value;
  }

  // The edge's two gradients largely cancel, which must not happen in a half type.
  template <class Stored>
  OC_INLINE void scatter(Stored* grad_x, int64_t row, int rank) const {
    const int64_t at = row * args.k + rank;
    const bool last = rank == args.k - 1;
    put(grad_x + head_offset(args.indices, args.width, args.k, row, rank),
        grad_values[at] + (last ? grad_edge[row] : 0));
    if (last) args.grad_m.as<T>()[at] = grad_slope[row] * tail_slope(at).derivative;
  }

  HeadArgs args;
  T *values, *slope, *edge, *grad_values, *grad_slope, *grad_edge;
  T* heights;  // or their gradient
};

namespace OC_TARGET {

// Each backend supplies these. The first calls Head::gather or Head::scatter for every rank.
template <class T>
void move_head(const Head<T>& head, Direction direction, const Launch& launch);
// Scratch that is known to be needed before the first step, so that none has to run twice.
size_t walk_scratch(const RowArgs& args, const Launch& launch);

template <class T>
size_t run_head_in(const HeadArgs& args, const Launch& launch) {
  Arena arena(launch.scratch);
  const Head<T> head(arena, args);
  const bool backward = args.grad.data;
  const auto array = [&](T* data) { return Array{data, args.m.dtype}; };
  const auto view = [&](Array dense) { return dense_view(dense, args.k); };

  RowArgs walk =
      dense_rows(backward ? RowKernel::kOrderPreservingBackward : RowKernel::kOrderPreserving,
                 args.rows, args.k);
  walk.formula = args.formula, walk.formula.module = true;
  walk.x = view(array(head.values)), walk.m = view(args.m), walk.order = view(args.order);
  walk.out = view(array(backward ? head.grad_values : head.heights));
  TailArgs tail{};
  tail.rows = args.rows, tail.width = args.width, tail.k = args.k;
  tail.x = args.x, tail.indices = args.indices, tail.grad = args.grad, tail.out = args.out;
  tail.slope = array(head.slope), tail.edge = array(head.edge);
  // No gradient depends on the heights.
  tail.heights = array(backward ? head.values : head.heights);
  if (backward) {
    walk.grad = view(tail.grad_heights = array(head.heights)), walk.grad_m = view(args.grad_m);
    tail.grad_slope = array(head.grad_slope), tail.grad_edge = array(head.grad_edge);
  }

  const size_t own = arena.used();
  size_t needed = own + walk_scratch(walk, launch);
  if (needed > launch.scratch_bytes) return needed;
  Launch rest = launch;
  rest.scratch = static_cast<char*>(launch.scratch) + own, rest.scratch_bytes -= own;
  const auto ran = [&](size_t bytes) {
    needed = greater(needed, own + bytes);
    return bytes <= rest.scratch_bytes;
  };
  move_head(head, Direction::kForward, launch);
  if (!backward) {
    if (ran(run_rows(walk, rest))) ran(run_tail(tail, rest));
  } else if (ran(run_tail(tail, rest)) && ran(run_rows(walk, rest))) {
    move_head(head, Direction::kBackward, launch);
  }
  return needed;
}

inline size_t run_head(const HeadArgs& args, const Launch& launch) {
  return args.m.dtype == DType::kFloat64 ? run_head_in<double>(args, launch)
                                         : run_head_in<float>(args, launch);
}

}  // namespace OC_TARGET
}  // namespace oc
