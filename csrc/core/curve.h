// A rising, piecewise linear map for each label. order_calib/reference/curve.py is the same in
// PyTorch.
#pragma once

#include "core/logarithm.h"
#include "core/weak_order.h"

namespace oc {

// Scores of (outer, labels, inner). The other tensors have the type of `out`. There is one piece
// more than there are knots.
struct ServeScoresArgs {
  int64_t outer, inner;
  int labels, pieces;
  bool probabilities, as_probabilities;
  double mask_level;
  Array x, knots, log_slopes, offsets, out;
  OC_FIELDS(outer, inner, labels, pieces, probabilities, as_probabilities, mask_level, x, knots,
            log_slopes, offsets, out)
};

constexpr int kMaxPieces = 128;

template <class V>
OC_INLINE V curve_slope(V log_slope) {
  return exponential(clamp(log_slope, -kWidestExponent<V>, kWidestExponent<V>));
}

// `slope(piece)` is that of the score's label.
template <class V, class Slope>
OC_INLINE V serve_score(const ServeScoresArgs& args, V z, Lane<V> offset, Slope slope) {
  using T = Lane<V>;
  if (args.probabilities) {
    const V odds = log_probability(z) - log_probability(T(1) - z);
    // Next to one half the two logarithms may round to one float, and the sign must not be lost.
    const V signed_odds = odds == 0 ? z - T(0.5) : odds;
    z = ((z >= 0) & (z <= 1)) ? signed_odds : splat<V>(kNaN<T>);
  }
  // Every term rises with the score, so their sum never falls, however it is rounded.
  V rise{};
  T low = -kLargest<T>;
  for (int piece = 0; piece < args.pieces; ++piece) {
    const T high = piece + 1 < args.pieces ? args.knots.as<T>()[piece] : kLargest<T>;
    rise = multiply_add(clamp(z, low, high) - clamp<T>(0, low, high), splat<V>(slope(piece)), rise);
    low = high;
  }
  const V margin = splat<V>(kMargin<T>);
  V out = (z > 0 ? greater(rise, margin) : (z < 0 ? lesser(rise, -margin) : V{})) + offset;
  out = z > static_cast<T>(args.mask_level) ? out : lesser(out, z);
  if (args.as_probabilities) {
    const V odds_against = exponential(lesser(-out, splat<V>(kWidestExponent<T>)));
    out = out < -kWidestExponent<T> ? V{} : T(1) / (T(1) + odds_against);
  }
  return z < kInfinity<T> ? out : splat<V>(kNaN<T>);
}

}  // namespace oc
