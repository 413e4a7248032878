// One element of each rule, forward or backward, on a backend's Sweep (see core/sweep.h).
//
// A Sweep holds a run of nodes `t`. evaluate(count) fills `values` with the integrand there, and
// backpropagate(count) also adds to the gradients what `for_values` gives them. Several threads may
// share a Sweep. All make the same calls: each() and sum() deal nodes out, and one of them leads().
#pragma once

#include "core/monotonic.h"
#include "core/sweep.h"

namespace oc {

template <class Sweep, class T = typename Sweep::Number>
OC_INLINE int place_nodes(const IntegralArgs& args, Sweep& sweep, int first, T lower, T upper) {
  const int count = lesser(kRunNodes, args.nodes - first);
  const T* const rule = args.rule.as<T>() + 2 * first;
  sweep.each(count, [&](int k) { sweep.t[k] = node_between(lower, upper, rule[2 * k]); });
  return count;
}

template <class Sweep, class T = typename Sweep::Number>
OC_INLINE void sweep_forward(const IntegralArgs& args, Sweep& sweep, int64_t element) {
  const T lower = args.lower.as<T>()[element], upper = args.upper.as<T>()[element];
  sweep.read_shift(element);
  T total = 0;
  for (int first = 0; first < args.nodes; first += kRunNodes) {
    const int count = place_nodes(args, sweep, first, lower, upper);
    const T* const weights = args.rule.as<T>() + 2 * first + 1;
    sweep.evaluate(count);
    total += sweep.sum(count, [&](int k) { return sweep.values[k] * weights[2 * k]; });
  }
  if (sweep.leads()) args.out.as<T>()[element] = total * (upper - lower);
}

template <class Sweep, class T = typename Sweep::Number>
OC_INLINE void sweep_backward(const IntegralArgs& args, Sweep& sweep, int64_t element) {
  const T lower = args.lower.as<T>()[element], upper = args.upper.as<T>()[element];
  const T grad = args.grad.as<T>()[element], scaled = grad * (upper - lower);
  sweep.read_shift(element);
  T at_lower = 0, at_upper = 0;
  if (args.goes_inward()) {
    for (int first = 0; first < args.nodes; first += kRunNodes) {
      const int count = place_nodes(args, sweep, first, lower, upper);
      const T* const weights = args.rule.as<T>() + 2 * first + 1;
      sweep.each(count, [&](int k) { sweep.for_values[k] = scaled * weights[2 * k]; });
      sweep.backpropagate(count);
      if (first == 0) at_lower = sweep.values[0];
      at_upper = sweep.values[count - 1];
    }
    sweep.write_grad_shift(element);
  } else {
    // Leibniz's rule needs only the two ends.
    sweep.each(2, [&](int k) { sweep.t[k] = k ? upper : lower; });
    sweep.evaluate(2);
    at_lower = sweep.values[0], at_upper = sweep.values[1];
  }
  if (!sweep.leads()) return;
  args.grad_lower.as<T>()[element] = -grad * at_lower;
  args.grad_upper.as<T>()[element] = grad * at_upper;
}

template <class Sweep, class T = typename Sweep::Number>
OC_INLINE void sweep_forward(const MonotonicArgs& args, Sweep& sweep, int64_t element) {
  sweep.read_shift(args.row(element));
  ForwardWalk<T> walk(args, element);
  for (bool arrived = false; !arrived;) {
    int count = 0;
    ForwardWalk<T> scout = walk;
    OC_NO_UNROLL
    for (bool ends = false; !ends && count < kRunNodes; count += 2) {
      if (sweep.leads()) sweep.t[count] = scout.middle(), sweep.t[count + 1] = scout.end();
      ends = scout.look_ahead(args);
    }
    sweep.evaluate(count);
    OC_NO_UNROLL
    for (int k = 0; !arrived && k < count; k += 2) {
      arrived = walk.step(args, sweep.values[k], sweep.values[k + 1]);
    }
  }
  if (sweep.leads()) walk.write(args, element);
}

template <class Sweep, class T = typename Sweep::Number>
OC_INLINE void sweep_backward(const MonotonicArgs& args, Sweep& sweep, int64_t element) {
  const int64_t row = args.row(element);
  BackwardWalk<T> walk(args, element, row, sweep.leads());
  if (!args.goes_inward()) return;
  sweep.read_shift(row);
  for (bool arrived = false; !arrived;) {
    int count = 0;
    OC_NO_UNROLL
    for (; !arrived && count < kRunNodes; count += 2) {
      if (sweep.leads()) {
        sweep.t[count] = walk.middle(), sweep.for_values[count] = walk.for_middle();
        sweep.t[count + 1] = walk.end(), sweep.for_values[count + 1] = walk.for_end();
      }
      arrived = walk.step();
    }
    sweep.backpropagate(count);
  }
  sweep.write_grad_shift(element);
}

}  // namespace oc
