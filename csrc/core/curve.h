// A rising, piecewise linear map for each label. order_calib/reference/curve.py is the same in
// PyTorch.
#pragma once

#include "core/logarithm.h"
#include "core/weak_order.h"

namespace oc {

// Scores of (outer, labels, inner). The other tensors have the type of `out`. There is one piece
// more than there are knots. If `paired`, there is one label, and its axis holds two classes.
// `shift`, which may be absent, has an entry for each label's absence and for its presence.
// With `grad`, which is that of the logits, `out` is the gradient for the scores.
struct ServeScoresArgs {
  int64_t outer, inner;
  int labels, pieces;
  bool paired, probabilities, as_probabilities;
  double mask_level;
  Array x, knots, log_slopes, offsets, shift, grad, out;
  OC_FIELDS(outer, inner, labels, pieces, paired, probabilities, as_probabilities, mask_level, x,
            knots, log_slopes, offsets, shift, grad, out)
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
    const V z = logit(score);
    V out = image(z);
    out = z > static_cast<T>(args_.mask_level) ? out : lesser(out, z);
    out = z < kInfinity<T> ? out : z;
    return args_.as_probabilities ? sigmoid(out) : out;
  }

  // Maps the difference of two classes' scores. The larger logit becomes 0, and a mask stays.
  OC_INLINE void serve(V& first, V& second) const {
    const T level = pair_mask_level();
    const auto valid = is_valid(first) & is_valid(second);
    const V z = logit(first, second);
    const V lead = image((first > level) & (second > level) ? z : V{});
    first = first > level ? (lead > 0 ? -lead : V{}) : first;
    second = second > level ? (lead > 0 ? V{} : lead) : second;
    if (args_.as_probabilities) {
      const V ahead = second - first;
      first = sigmoid(-ahead), second = sigmoid(ahead);
    }
    first = valid ? first : splat<V>(kNaN<T>), second = valid ? second : splat<V>(kNaN<T>);
  }

  // The gradient for a score, from that for its result.
  OC_INLINE V pull_back(V score, V grad) const {
    const V z = logit(score);
    V pull = grad * slope_at(z);
    if (args_.probabilities) {
      pull = through_log_probability(score, pull) + through_log_probability(T(1) - score, pull);
    }
    return (z > static_cast<T>(args_.mask_level)) & (z < kInfinity<T>) ? pull : V{};
  }

  // The same for two classes, in place. Only the one that is behind has a result that moves.
  OC_INLINE void pull_back(V first, V second, V& for_first, V& for_second) const {
    const T level = pair_mask_level();
    const V z = logit(first, second);
    const auto moves = is_valid(first) & is_valid(second) & (first > level) & (second > level) &
                       (magnitude(z) < kInfinity<T>);
    const V pull = (image(z) > 0 ? -for_first : for_second) * slope_at(z);
    for_first = args_.probabilities ? through_log_probability(first, -pull) : -pull;
    for_second = args_.probabilities ? through_log_probability(second, pull) : pull;
    for_first = moves ? for_first : V{};
    for_second = moves ? for_second : V{};
  }

 private:
  OC_INLINE V logit(V score) const {
    if (!args_.probabilities) return score;
    const auto valid = (score >= -kOvershoot<T>)&(T(1) - score >= -kOvershoot<T>);
    return valid ? log_odds(T(1) - score, score) : splat<V>(kNaN<T>);
  }

  OC_INLINE V logit(V first, V second) const {
    return args_.probabilities ? log_odds(first, second) : second - first;
  }

  OC_INLINE T pair_mask_level() const {
    return args_.probabilities ? -kInfinity<T> : static_cast<T>(args_.mask_level);
  }

  // For one of two classes' scores.
  OC_INLINE auto is_valid(V score) const {
    const T least = args_.probabilities ? -kOvershoot<T> : -kInfinity<T>;
    return (score >= least) & (score < kInfinity<T>);
  }

  // On a knot it is that of the piece above.
  OC_INLINE V slope_at(V z) const {
    V slope = splat<V>(slope_(0));
    for (int piece = 1; piece < args_.pieces; ++piece) {
      slope = z >= args_.knots.as<T>()[piece - 1] ? splat<V>(slope_(piece)) : slope;
    }
    return slope;
  }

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
