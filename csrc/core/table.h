// An increasing, piecewise linear map, given by a table.
//
// Knot j lies at (first_knot + j) * step, and the step is a power of two, so knots and the choice
// of panel are exact. The table has a (value, slope) entry for each panel and one more at each end,
// for all that lies beyond. An entry's value belongs to its left knot; the first entry has none,
// and uses its right one. A result is capped at the next entry's value, so that rounding cannot
// make the map fall at a knot.
#pragma once

#include "core/logarithm.h"
#include "core/weak_order.h"

namespace oc {

template <class V>
struct Place {
  Bits<V> entry;
  V offset;  // from the entry's knot
};

template <class T>
class Table {
 public:
  OC_INLINE explicit Table(const LookupArgs& args)
      : entries_(args.table.as<T>()),
        last_(args.panels + 1),
        first_(static_cast<T>(args.first_knot)),
        end_(static_cast<T>(args.first_knot + args.panels)),
        step_(static_cast<T>(args.step)),
        density_(static_cast<T>(1 / args.step)) {}

  // NaN falls in the first entry.
  template <class V>
  OC_INLINE Place<V> locate(V x) const {
    // Adding this rounds to an integer, and leaves that in the low bits.
    constexpr T kRound = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;
    const V scaled = lesser(greater(x * density_, splat<V>(first_ - 1)), splat<V>(end_));
    const V nearest = (scaled + kRound) - kRound;
    const V knot = nearest > scaled ? nearest - 1 : nearest;
    const Bits<V> entry =
        bit_cast<Bits<V>>(knot + kRound) - bit_cast<Bits<T>>(kRound + (first_ - 1));
    // If x * density_ underflows, x lies just left of its knot.
    return {entry, knot < first_ ? x - first_ * step_ : greater(V{}, x - knot * step_)};
  }

  OC_INLINE T value(int entry) const { return entries_[2 * entry]; }
  OC_INLINE T slope(int entry) const { return entries_[2 * entry + 1]; }
  OC_INLINE T cap(int entry) const { return entry < last_ ? value(entry + 1) : kLargest<T>; }

  template <class V>
  static OC_INLINE V interpolate(V value, V slope, V cap, V offset) {
    return lesser(cap, multiply_add(offset, slope, value));
  }

  OC_INLINE T slope_at(T x) const { return slope(locate(x).entry); }

  OC_INLINE T operator()(T x) const {
    const auto [entry, offset] = locate(x);
    return interpolate(value(entry), slope(entry), cap(entry), offset);
  }

 private:
  const T* entries_;
  int last_;
  T first_, end_, step_, density_;
};

// Temperature scaling, which needs no table.
template <class T>
class Line {
  // The logarithm counts only this far from zero, so that the slope is a normal float32.
  static constexpr T kWidestLog = 80;

 public:
  OC_INLINE explicit Line(const LookupArgs& args)
      : log_(*args.table.as<T>()),
        slope_(exponential(greater(-kWidestLog, lesser(kWidestLog, -log_)))) {}

  OC_INLINE T slope_at(T) const { return slope_; }

  template <class V>
  OC_INLINE V operator()(V x) const {
    return lesser(splat<V>(kLargest<T>), multiply_add(x, splat<V>(slope_), V{}));
  }

  // The gradient for the logarithm, from a sum of logits times their results' gradients.
  OC_INLINE double grad_log(double moment) const {
    return magnitude(log_) > kWidestLog ? 0 : -moment * slope_;
  }

 private:
  T log_, slope_;
};

// The result for x, whose image is `image`, in a row whose largest logit is `top`.
template <class V>
OC_INLINE V keep_top(V x, V image, V top, V top_image, Lane<V> mask_level_image) {
  const V live = x < top ? lesser(just_under(top_image), image) : top_image;
  const V mask = lesser(mask_ceiling(splat<V>(mask_level_image), top_image), x);
  const V result = x > kMaskLevel<V> ? live : (top > kMaskLevel<V> ? mask : x);
  return top < kInfinity<V> ? result : splat<V>(kNaN<V>);
}

}  // namespace oc
