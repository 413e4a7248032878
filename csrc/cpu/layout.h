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

  // An inclusive scan over the part of the row that v holds.
  template <Direction kDirection, int kDistance = 1, class U, class Op>
  static OC_INLINE U scan(U v, Op op, Lane<U> identity) {
    if constexpr (kDistance < kLanesOf<U>) {
      const U fill = splat<U>(identity);
      const U earlier = kDirection == Direction::kForward
                            ? shuffle<Window<kLanesOf<U> - kDistance>>(fill, v)
                            : shuffle<Window<kDistance>>(v, fill);
      return scan<kDirection, 2 * kDistance>(op(v, earlier), op, identity);
    } else {
      return v;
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

  OC_INLINE V add(V v) {
    if constexpr (!kFloat) {
      return advance(total_.low, v);
    } else {
      // In a Row both halves of the vector continue one sum.
      Wide w = widen(v);
      D& second = Layout::kRows == 1 ? total_.low : total_.high;
      if (kDirection == Direction::kForward) w.low = advance(total_.low, w.low);
      w.high = advance(second, w.high);
      if (kDirection == Direction::kBackward) w.low = advance(total_.low, w.low);
      return narrow(w);
    }
  }

 private:
  static OC_INLINE D advance(D& total, D v) {
    const D local = Layout::template scan<kDirection>(v, Plus{}, 0.0);
    const D sum = total + local;
    total += Layout::template carry<kDirection>(local);
    return sum;
  }

  Wide total_{};
};

}  // namespace oc::OC_TARGET
