// What the elementwise maps share to keep weak order. order_calib/reference/weak_order.py is the
// same in PyTorch.
#pragma once

#include "core/number.h"

namespace oc {

// Modules treat a logit at or below this as a mask.
template <class V>
constexpr Lane<V> kMaskLevel = -65504;

// Far enough under v that softmax tells the two apart.
template <class V>
OC_INLINE V just_under(V v) {
  return v - Lane<V>(0x1p-20) * greater(magnitude(v), splat<V>(1));
}

// The highest result that a mask may have: under every other one, with probability 0.
template <class V>
OC_INLINE V mask_ceiling(V lowest_result, V highest_result) {
  return lesser(lowest_result, highest_result - Lane<V>(1024));
}

}  // namespace oc
