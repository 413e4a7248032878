// A rising, piecewise linear map for each label. order_calib/reference/curve.py is the same in
// PyTorch.
#pragma once

#include "core/logarithm.h"
#include "core/weak_order.h"

namespace oc {

// Scores of (outer, labels, inner). The other tensors have the type of `out`. There is one piece
// more than there are knots. If `paired`, there is one label, and its axis holds two classes.
// `shift`, which may be absent, has an entry for each label's absence and for its presence.
struct ServeScoresArgs {
  int64_t outer, inner;
  int labels, pieces;
  bool paired, probabilities, as_probabilities;
  double mask_level;
  Array x, knots, log_slopes, offsets, shift, out;
  OC_FIELDS(outer, inner, labels, pieces, paired, probabilities, as_probabilities, mask_level, x,
            knots, log_slopes, offsets, shift, out)
};

constexpr int kMaxPieces = 128;

template <class V>
OC_INLINE V curve_slope(V log_slope) {
  return exponential(clamp(log_slope, -kWidestExponent<V>, kWidestExponent<V>));
}

// One label's map. `slope(piece)` is that label's.
template <class V, class Slope>
class Curve {
  using T = Lane<V>;

 public:
  OC_INLINE Curve(const ServeScoresArgs& args, int64_t label, Slope slope)
      : args_(args), slope_(slope), offset_(args.offsets.as<T>()[label]) {
    const T* const shift = args.shift.as<T>();
    if (shift) offset_ += shift[2 * label + 1] - shift[2 * label];
  }

  OC_INLINE V serve(V score) const {
    V z = score;
    if (args_.probabilities) {
      const auto valid = (score >= -kOvershoot<T>)&(T(1) - score >= -kOvershoot<T>);
      z = valid ? log_odds(T(1) - score, score) : splat<V>(kNaN<T>);
    }
    V out = image(z);
    out = z > static_cast<T>(args_.mask_level) ? out : lesser(out, z);
    out = z < kInfinity<T> ? out : z;
    return args_.as_probabilities ? sigmoid(out) : out;
  }

  // Maps the difference of two classes' scores. The larger logit becomes 0, and a mask stays.
  OC_INLINE void serve(V& first, V& second) const {
    const T level = args_.probabilities ? -kInfinity<T> : static_cast<T>(args_.mask_level);
    const T least = args_.probabilities ? -kOvershoot<T> : -kInfinity<T>;
    const auto valid =
        (first >= least) & (second >= least) & (first < kInfinity<T>)&(second < kInfinity<T>);
    const V z = args_.probabilities ? log_odds(first, second) : second - first;
    const V lead = image((first > level) & (second > level) ? z : V{});
    first = first > level ? (lead > 0 ? -lead : V{}) : first;
    second = second > level ? (lead > 0 ? V{} : lead) : second;
    if (args_.as_probabilities) {
      const V ahead = second - first;
      first = sigmoid(-ahead), second = sigmoid(ahead);
    }
    first = valid ? first : splat<V>(kNaN<T>), second = valid ? second : splat<V>(kNaN<T>);
  }

 private:
  static OC_INLINE V log_odds(V against, V p) {
    const V odds = log_probability(p) - log_probability(against);
    // Next to one half the two logarithms may round to one float, and the sign must not be lost.
    return odds == 0 ? p - against : odds;
  }

  static OC_INLINE V sigmoid(V z) {
    const V odds_against = exponential(lesser(-z, splat<V>(kWidestExponent<T>)));
    return z >= -kWidestExponent<T> ? T(1) / (T(1) + odds_against) : (z < 0 ? V{} : z);
  }

  // Every term rises with the score, so their sum never falls, however it is rounded.
  OC_INLINE V image(V z) const {
    V rise{};
    T low = -kLargest<T>;
    for (int piece = 0; piece < args_.pieces; ++piece) {
      const T high = piece + 1 < args_.pieces ? args_.knots.as<T>()[piece] : kLargest<T>;
      const V part = clamp(z, low, high) - clamp<T>(0, low, high);
      rise = multiply_add(part, splat<V>(slope_(piece)), rise);
      low = high;
    }
    const V margin = splat<V>(kMargin<T>);
    return (z > 0 ? greater(rise, margin) : (z < 0 ? lesser(rise, -margin) : V{})) + offset_;
  }

  const ServeScoresArgs& args_;
  Slope slope_;
  T offset_;
};

}  // namespace oc
