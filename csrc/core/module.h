// What a module adds around the walk (Formula::module), and what its network sees of a row.
// order_calib/reference/modules.py is the same in PyTorch.
//
// Before the walk, finite masks become -inf, the slopes are centred, and the row itself supplies
// the offset. After it, the top may move to zero, and finite masks become finite again.
#pragma once

#include "core/walk.h"
#include "core/weak_order.h"

namespace oc {

template <class V>
OC_INLINE V hide_mask(V x) {
  return x <= kMaskLevel<V> ? splat<V>(-kInfinity<V>) : x;
}

// Softplus is 1 at log(e - 1), so a network that gives zeros leaves the row as it is.
template <class V>
OC_INLINE V centred(Formula f, V m) {
  return f.softplus ? m + Lane<V>(0.5413248546129181) : m;
}

// `top` is the row's largest logit, after hide_mask. This takes the place of m's last entry.
template <class V>
OC_INLINE V module_offset(Formula f, V top) {
  return f.zero_top ? splat<V>(-kMargin<V>) : top;
}

// The result for the logit x, from the walk's. The gradient ignores this step.
template <class V>
OC_INLINE V with_zero_top(Formula f, V x, V top, V walked) {
  return f.zero_top ? (((x == top) & (x > kMaskLevel<V>)) ? V{} : walked) : walked;
}

// The least of these over a row is its `lowest`.
template <class V>
OC_INLINE V unless_masked(V result) {
  return is_masked(result) ? splat<V>(kLargest<V>) : result;
}

// People choose a finite mask so that 0 * mask is not NaN. It stays finite, with probability 0.
template <class V>
OC_INLINE V restore_mask(V x, V result, V lowest) {
  return is_masked(result) ? lesser(x, just_under(lowest) - kMaskDepth<V>) : result;
}

// Whether a network sees the logit as it is.
template <class V>
OC_INLINE auto is_own_feature(V x) {
  return (x > kMaskLevel<V>)&(x <= -kMaskLevel<V>);
}

// The least of these over a row is what a network sees in place of a mask or a NaN.
template <class V>
OC_INLINE V bounded(V x) {
  return is_own_feature(x) ? x : splat<V>(-kMaskLevel<V>);
}

template <class V>
OC_INLINE V feature(V x, V lowest) {
  return x > kMaskLevel<V> ? bounded(x) : lowest;
}

// The logits that tie for `lowest` each get a `share` of the masks' gradient.
template <class V>
OC_INLINE V feature_grad(V x, V grad, V lowest, V share) {
  return is_own_feature(x) ? (x == lowest ? grad + share : grad) : V{};
}

}  // namespace oc
