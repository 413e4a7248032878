// The op's formula, one step at a time.
//
// Every kernel walks a sorted row away from its anchor. Position 0 is the largest logit for the top
// anchor and the smallest for the bottom one. Position 0 takes the offset, and each later position
// takes the slope of the step that reaches it. The walk's height starts at the offset and only
// falls; the bottom anchor mirrors it. So the scans, the repair and the gradient exist once.
#pragma once

#include "core/activation.h"

namespace oc {

OC_INLINE int rank_at(Formula f, int width, int position) {
  return f.bottom ? width - 1 - position : position;
}

OC_INLINE int m_index_at(Formula f, int width, int position) {
  return f.bottom || position == 0 ? width - 1 - position : position - 1;
}

template <class V>
OC_INLINE auto is_masked(V y) {
  return y == -kInfinity<V>;
}

// NaN or +inf, in x or in m, turns the whole row to NaN.
template <class V>
OC_INLINE auto spoils_row(V v) {
  return !(v < kInfinity<V>);
}

// Subtracting from zero, unlike negating, never makes -0.
template <class V>
OC_INLINE V mirror(Formula f, V v) {
  return f.bottom ? V{} - v : v;
}

template <class V>
OC_INLINE V first_height(Formula f, V offset) {
  return mirror(f, greater(offset, splat<V>(-kLargest<V>)));
}

template <class V>
OC_INLINE V result_at(Formula f, V y, V height) {
  return is_masked(y) ? y : mirror(f, height);
}

// The step from one logit to the next. A step to or from a mask is a tie with no gradient. With
// kFinite, the caller knows that both logits and the gated gap are finite.
template <class V, bool kFinite = false>
class Step {
 public:
  OC_INLINE Step(Formula f, V from, V to, V m)
      : Step(f, from, to, f.softplus ? softplus(m) : relu(m)) {}

  OC_INLINE Step(Formula f, V from, V to, Activated<V> slope)
      : f_(f), from_(from), to_(to), slope_(slope) {
    const V gap = kFinite ? magnitude(from - to) : (live() ? magnitude(from - to) : V{});
    gated_ = f.square ? gap * gap : gap;
    gate_slope_ = f.square ? gap + gap : splat<V>(1);
  }

  // Whether the result must fall here. The gap cannot say: it may underflow.
  OC_INLINE auto distinct() const {
    if constexpr (kFinite) {
      return from_ != to_;
    } else {
      return live() & (from_ != to_);
    }
  }

  OC_INLINE V drop() const { return saturated() * slope_.value; }

  // `beyond` is the sum of the result's gradient over this position and all later ones.
  OC_INLINE V grad_m(V beyond) const {
    const V grad = beyond * (saturated() * slope_.derivative);
    if (kFinite) return slope_.derivative > 0 ? (f_.bottom ? grad : -grad) : V{};
    return (live() & (slope_.derivative > 0)) ? (f_.bottom ? grad : -grad) : V{};
  }

  // The gradient that this step adds to `to` and takes from `from`.
  OC_INLINE V pull(V beyond) const {
    const V pull = beyond * slope_.value * gate_slope_;
    return kFinite ? pull : ((live() & (gated_ < kInfinity<V>)) ? pull : V{});
  }

 private:
  OC_INLINE auto live() const { return lesser(from_, to_) > -kInfinity<V>; }
  OC_INLINE V saturated() const { return kFinite ? gated_ : lesser(gated_, splat<V>(kLargest<V>)); }

  Formula f_;
  V from_, to_, gated_, gate_slope_;
  Activated<V> slope_;
};

}  // namespace oc
