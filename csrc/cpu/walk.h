// The gated cumulative sum and its gradient, over slabs in walk order (see core/walk.h).
//
// `y` has its first class repeated just before it, and a Row is padded with masks. Both functions
// return the lanes whose row is spoiled.
#pragma once

#include "core/keys.h"
#include "core/walk.h"
#include "cpu/layout.h"

namespace oc::OC_TARGET {

template <class L, class T>
Bits<Vec<T>> walk_forward(Formula f, int size, const T* y, const T* m, T* result) {
  using V = Vec<T>;
  using K = Bits<V>;
  constexpr Direction kAway = Direction::kForward;

  const V start = first_height(f, L::template carry<Direction::kBackward>(load<V>(m)));
  RunningSum<L, kAway> height(start);
  K last = ladder_key(start), spoiled{};
  for (int i = 0; i < size; i += kLanes<T>) {
    const V to = load<V>(y + i), slope = load<V>(m + i);
    const Step<V> step(f, load<V>(y + i - L::kRows), to, slope);
    spoiled |= spoils_row(to) | spoils_row(slope);
    const K key = ladder_key(height.add(-step.drop()));

    // The order repair: each distinct logit stands at least one rung under the one before, and a
    // tie stands level with it. Adding the count of rungs so far makes that a running minimum.
    const K distinct = step.distinct();
    const K rungs = L::template scan<kAway>(-distinct, Plus{}, 0);
    const K lifted = distinct ? key + rungs : splat<K>(kLargest<K>);
    const K repaired = lesser(L::template scan<kAway>(lifted, Min{}, kLargest<K>), last) - rungs;
    last = greater(L::template carry<kAway>(repaired), splat<K>(ladder_key(-kInfinity<T>)));
    store(result + i, result_at(f, to, from_ladder_key<V>(repaired)));
  }
  return L::over_row(spoiled, Min{});
}

// `grad` is replaced by the gradient for y.
template <class L, class T>
Bits<Vec<T>> walk_backward(Formula f, int size, const T* y, const T* m, T* grad, T* grad_m) {
  using V = Vec<T>;
  // Summing from the far end keeps a huge gap there from multiplying the rounding of the rest.
  RunningSum<L, Direction::kBackward> sum(V{});
  Bits<V> spoiled{};
  V beyond{}, later_pull{};
  for (int i = size - kLanes<T>; i >= 0; i -= kLanes<T>) {
    const V to = load<V>(y + i), slope = load<V>(m + i);
    const Step<V> step(f, load<V>(y + i - L::kRows), to, slope);
    spoiled |= spoils_row(to) | spoils_row(slope);
    beyond = sum.add(is_masked(to) ? V{} : load<V>(grad + i));
    V pull = step.pull(beyond);
    if (i == 0) pull = iota<V>() < T{L::kRows} ? V{} : pull;  // no step reaches position 0
    store(grad + i, pull - L::next(pull, later_pull));
    store(grad_m + i, step.grad_m(beyond));
    later_pull = pull;
  }
  memcpy(grad_m, &beyond, L::kRows * sizeof(T));
  return L::over_row(spoiled, Min{});
}

}  // namespace oc::OC_TARGET
