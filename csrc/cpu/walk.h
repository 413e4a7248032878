// The gated cumulative sum and its gradient, over slabs in walk order (see core/walk.h).
//
// A Row's `y` is padded with masks. Both functions return the lanes whose row is spoiled.
#pragma once

#include "core/keys.h"
#include "core/walk.h"
#include "cpu/layout.h"
#include "cpu/stream.h"

namespace oc::OC_TARGET {

// The order repair: each distinct logit stands at least one rung under the one before, and a tie
// stands level with it. Adding the count of rungs so far makes that a running minimum.
template <class L, class V>
OC_INLINE V repair(V height, V last, Bits<V> distinct) {
  using K = Bits<V>;
  constexpr Direction kAway = Direction::kForward;
  const K rungs = L::template scan<kAway>(-distinct, Plus{}, 0);
  const K lifted = distinct ? ladder_key(height) + rungs : splat<K>(kLargest<K>);
  const K lowest = lesser(L::template scan<kAway>(lifted, Min{}, kLargest<K>), ladder_key(last));
  return from_ladder_key<V>(lowest - rungs);
}

// `y` is replaced by the results.
template <class L, class T>
Bits<Vec<T>> walk_forward(Formula f, int size, T* y, const T* m, Stream ahead) {
  using V = Vec<T>;
  const V start = first_height(f, L::template carry<Direction::kBackward>(load<V>(m)));
  RunningSum<L, Direction::kForward> sum(start);
  V last = on_ladder(start), last_y = L::template carry<Direction::kBackward>(load<V>(y));
  Bits<V> spoiled{};
  for (int i = 0; i < size; i += kLanes<T>) {
    ahead.fetch();
    const V to = load<V>(y + i), slope = load<V>(m + i);
    const Step<V> step(f, L::previous(last_y, to), to, slope);
    spoiled |= spoils_row(to) | spoils_row(slope);

    V height = on_ladder(sum.add(-step.drop()));
    const V before = L::previous(last, height);
    if (any((height > before) | ((height == before) == step.distinct()))) {
      height = repair<L>(height, L::template carry<Direction::kForward>(last), step.distinct());
    }
    store(y + i, result_at(f, to, height));
    last_y = to;
    last = height;
  }
  return L::over_row(spoiled, Min{});
}

// `grad` is replaced by the gradient for y.
template <class L, class T>
Bits<Vec<T>> walk_backward(Formula f, int size, const T* y, const T* m, T* grad, T* grad_m,
                           Stream ahead, Stream also) {
  using V = Vec<T>;
  // Summing from the far end keeps a huge gap there from multiplying the rounding of the rest.
  RunningSum<L, Direction::kBackward> sum(V{});
  Bits<V> spoiled{};
  const V first_y = L::template carry<Direction::kBackward>(load<V>(y));
  V beyond{}, later_pull{};
  for (int i = size - kLanes<T>; i >= 0; i -= kLanes<T>) {
    ahead.fetch();
    also.fetch();
    const V to = load<V>(y + i), slope = load<V>(m + i);
    const Step<V> step(f, L::previous(i ? load<V>(y + i - kLanes<T>) : first_y, to), to, slope);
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
