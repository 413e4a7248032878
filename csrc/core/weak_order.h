// What the elementwise maps share to keep weak order. order_calib/reference/weak_order.py is the
// same in PyTorch.
#pragma once

#include "core/number.h"

namespace oc {

// Modules treat a logit at or below this as a mask.
template <class V>
constexpr Lane<V> kMaskLevel = -65504;

// How far under a result a mask must stand to have probability 0.
template <class V>
constexpr Lane<V> kMaskDepth = 1024;

// The least difference that softmax keeps, between results up to 1 in size.
template <class V>
constexpr Lane<V> kMargin = 0x1p-20;

// Far enough under v that softmax tells the two apart.
template <class V>
OC_INLINE V just_under(V v) {
  return v - kMargin<V> * greater(magnitude(v), splat<V>(1));
}

// The highest result that a mask may have: under every other one, with probability 0.
template <class V>
OC_INLINE V mask_ceiling(V lowest_result, V highest_result) {
  return lesser(lowest_result, highest_result - kMaskDepth<V>);
}

}  // namespace oc
