// A ReLU network along a run of nodes that move one way, with no matrix product at a node.
//
// Along such a run each unit of the first layer switches on or off at most once. Between two
// switches the second layer's input is a line, level + slope * t, and a switch adds the unit's own
// line times its outgoing weights to it, or takes that away. So N nodes cost H² + N H, not N H².
// Units that are on at the first node are added in their order, and switches by node and then by
// unit, so the bits at a node do not depend on how many nodes follow it.
//
// Backward, a unit needs two sums over the nodes at which it is on: of the gradient for the second
// layer's input, and of that times t. Those nodes begin or end the run, so the sums are running
// ones, taken from that end. Nothing is subtracted.
//
// cpu/sweep.cpp and cuda/sweep.cu each have a Sweep, and core/swept_rules.h uses them.
#pragma once

#include "core/integrand.h"

namespace oc {

constexpr int kMaxSweptWidth = 128;

// The longest run. The next one starts afresh, which drops the rounding that switches left behind.
constexpr int kRunNodes = 64;

// With no sum in it, this cannot be fused in one place and not in another. A NaN is on, and
// spreads.
template <class V>
OC_INLINE auto is_on(V weight, V bias, Lane<V> t) {
  return !(weight * t <= -bias);
}

// Sorts switches by node and then by unit, and says which way they go: `goes_on` is 0 or 1.
template <class I>
OC_INLINE I switch_key(I node, I unit, I goes_on) {
  return (node * kMaxSweptWidth + unit) * 2 + goes_on;
}

// From `node` on, a unit gives `bias + weight * t` more than before: both are negated if it goes
// off.
template <class T>
struct alignas(16) Switch {
  static OC_INLINE Switch from_key(unsigned key, T weight, T bias) {
    const int goes_on = key % 2;
    const T sign = 2 * goes_on - 1;
    return {sign * weight, sign * bias, static_cast<int>(key / 2 % kMaxSweptWidth),
            static_cast<int16_t>(key / 2 / kMaxSweptWidth), static_cast<int16_t>(goes_on)};
  }

  T weight, bias;
  int unit;
  int16_t node, goes_on;
};

}  // namespace oc
