// A module's work on either side of the walk (see core/module.h), over slabs in walk order.
#pragma once

#include "core/module.h"
#include "cpu/layout.h"

namespace oc::OC_TARGET {

// Makes the walk's `y` from the sorted logits `x`, which it may replace, and completes `m`.
template <class L, class T>
void before_walk(Formula f, int size, const T* x, T* y, T* m) {
  using V = Vec<T>;
  const V offset = module_offset(f, hide_mask(first_of<L>(x)));
  for (int i = 0; i < size; i += kLanes<T>) {
    const V slope = centred(f, load<V>(m + i));
    store(y + i, hide_mask(load<V>(x + i)));
    store(m + i, i ? slope : (iota<V>() < T{L::kRows} ? offset : slope));
  }
}

template <class L, class T>
void after_walk(Formula f, int size, const T* x, T* results) {
  using V = Vec<T>;
  const V top = first_of<L>(x);
  V lowest = splat<V>(kLargest<T>), least = lowest;
  for (int i = 0; i < size; i += kLanes<T>) {
    const V result = with_zero_top(f, load<V>(x + i), top, load<V>(results + i));
    lowest = Min{}(unless_masked(result), lowest);
    // What is -inf both before and after, as a Row's padding is, needs no restoring.
    least = is_masked(load<V>(x + i)) ? least : Min{}(result, least);
    store(results + i, result);
  }
  if (!any(is_masked(least))) return;
  lowest = L::over_row(lowest, Min{});
  for (int i = 0; i < size; i += kLanes<T>) {
    store(results + i, restore_mask(load<V>(x + i), load<V>(results + i), lowest));
  }
}

// The offset's gradient belongs to the top logit, or to nothing.
template <class L, class T>
void after_walk_backward(Formula f, T* grad_y, T* grad_m) {
  for (int lane = 0; lane < L::kRows; ++lane) {
    grad_y[lane] += f.zero_top ? 0 : grad_m[lane];
    grad_m[lane] = 0;
  }
}

}  // namespace oc::OC_TARGET
