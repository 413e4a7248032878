// The two ways in which the CPU kernels lay logits over vector lanes.
//
// A kernel copies its share of a tensor into a slab: a flat, padded buffer in the type that it
// computes in. In a Tile, the slab holds one row in each lane, so nothing ever crosses lanes. In a
// Row, it holds one row, and scans run across the lanes. Everything else is written once for both.
#pragma once

#include "cpu/simd.h"

namespace oc::OC_TARGET {

template <class Real>
struct Tile {
  using T = Real;
  using V = Vec<T>;
  using Index = Vec<int32_t, kLanes<T>>;
  // Rows in a slab, and so the distance between neighbouring classes.
  static constexpr int kRows = kLanes<T>;

  template <Direction, class U, class Op>
  static OC_INLINE U scan(U v, Op, Lane<U>) {
    return v;
  }

  template <Direction, class U, int kCount>
  static OC_INLINE void add_along(U (&)[kCount]) {}

  template <Direction, class U>
  static OC_INLINE U carry(U v) {
    return v;
  }

  template <class U, class Op>
  static OC_INLINE U over_row(U v, Op) {
    return v;
  }

  // Each lane's neighbouring class, given this vector and the one before or after it.
  static OC_INLINE V previous(V before, V) { return before; }
  static OC_INLINE V next(V, V after) { return after; }
};

template <class Real>
struct Row {
  using T = Real;
  using V = Vec<T>;
  using Index = Vec<int32_t, kLanes<T>>;
  static constexpr int kRows = 1;

  template <Direction kDirection, int kDistance, class U>
  static OC_INLINE U shifted(U v, U fill) {
    return kDirection == Direction::kForward ? shuffle<Window<kLanesOf<U> - kDistance>>(fill, v)
                                             : shuffle<Window<kDistance>>(v, fill);
  }

  // An inclusive scan over the part of the row that v holds.
  template <Direction kDirection, int kDistance = 1, class U, class Op>
  static OC_INLINE U scan(U v, Op op, Lane<U> identity) {
    if constexpr (kDistance < kLanesOf<U>) {
      const U earlier = shifted<kDirection, kDistance>(v, splat<U>(identity));
      return scan<kDirection, 2 * kDistance>(op(v, earlier), op, identity);
    } else {
      return v;
    }
  }

  // The scan of a sum, in each of several vectors.
  template <Direction kDirection, int kDistance = 1, class U, int kCount>
  static OC_INLINE void add_along(U (&v)[kCount]) {
    if constexpr (kDistance < kLanesOf<U>) {
      OC_EACH(k, kCount) v[k] += shifted<kDirection, kDistance>(v[k], U{});
      add_along<kDirection, 2 * kDistance>(v);
    }
  }

  // What a scanned vector hands to the next one.
  template <Direction kDirection, class U>
  static OC_INLINE U carry(U v) {
    return shuffle<Broadcast<kDirection == Direction::kForward ? kLanesOf<U> - 1 : 0>>(v, v);
  }

  template <class U, class Op>
  static OC_INLINE U over_row(U v, Op op) {
    return reduce(v, op);
  }

  static OC_INLINE V previous(V before, V v) { return shuffle<Window<kLanes<T> - 1>>(before, v); }
  static OC_INLINE V next(V v, V after) { return shuffle<Window<1>>(v, after); }
};

// Position 0 of a slab, in every lane of its row.
template <class L, class T>
OC_INLINE Vec<T> first_of(const T* slab) {
  return L::template carry<Direction::kBackward>(load<Vec<T>>(slab));
}

// A running sum along the row, carried in float64.
template <class Layout, Direction kDirection>
class RunningSum {
  using V = typename Layout::V;
  using D = Vec<double>;
  static constexpr bool kFloat = sizeof(typename Layout::T) == 4;

 public:
  OC_INLINE explicit RunningSum(V start) {
    if constexpr (kFloat) {
      total_ = widen(start);
    } else {
      total_.low = start;
    }
  }

  // Replaces each vector by the sums up to it. They come in the order of the sum's direction.
  template <int kCount>
  OC_INLINE void add(V (&v)[kCount]) {
    if constexpr (!kFloat) {
      OC_EACH(k, kCount) v[k] = rounded(v[k]);
      Layout::template add_along<kDirection>(v);
      OC_EACH(k, kCount) advance(total_.low, v[k]);
    } else {
      D low[kCount], high[kCount];
      OC_EACH(k, kCount) {
        const Wide wide = widen(v[k]);
        low[k] = wide.low, high[k] = wide.high;
      }
      Layout::template add_along<kDirection>(low);
      Layout::template add_along<kDirection>(high);
      // In a Row both halves of the vector continue one sum.
      D& second = Layout::kRows == 1 ? total_.low : total_.high;
      OC_EACH(k, kCount) {
        if (kDirection == Direction::kForward) advance(total_.low, low[k]);
        advance(second, high[k]);
        if (kDirection == Direction::kBackward) advance(total_.low, low[k]);
      }
      OC_EACH(k, kCount) v[k] = narrow({low[k], high[k]});
    }
  }

  OC_INLINE V add(V v) {
    V one[] = {v};
    add(one);
    return one[0];
  }

 private:
  static OC_INLINE void advance(D& total, D& local) {
    const D step = Layout::template carry<kDirection>(local);
    local += total;
    total += step;
  }

  Wide total_{};
};

}  // namespace oc::OC_TARGET
