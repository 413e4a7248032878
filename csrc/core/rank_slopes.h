// The slopes of the default calibrator. order_calib/reference/rank_slopes.py is the same in
// PyTorch, and describes the weights.
//
// A `Row` has logit(rank), which is -inf for a mask; own(rank, column, weights), which reads four
// weights of that rank's class; and any(lanes). Nothing here keeps an array, so a CUDA thread can
// work out any segment alone.
#pragma once

#include "core/logarithm.h"
#include "core/walk.h"

namespace oc {

// Scores of (outer, width, inner) to calibrated logits or probabilities. With a head, inner is 1.
// The float tensors after `x` have the type of the results, and those after `weights` may be
// absent. The backward pass reads `grad`, and writes the gradient of `x` to `out`.
struct ServeRowsArgs {
  int64_t outer, inner;
  int width, head;
  bool classes_last;
  int segments, row_ramps, gap_ramps, class_gaps;
  bool probabilities, as_probabilities;
  double mask_level;
  Array x, knots, weights, class_weights, log_softness, bias, diagonal, mixing, shift, grad, out;
  OC_FIELDS(outer, inner, width, head, classes_last, segments, row_ramps, gap_ramps, class_gaps,
            probabilities, as_probabilities, mask_level, x, knots, weights, class_weights,
            log_softness, bias, diagonal, mixing, shift, grad, out)

  // See core/correction.h.
  OC_INLINE bool corrects() const { return bias.data || shift.data; }
  // Whether the map itself takes the softmax, and no correction after it.
  OC_INLINE bool ends_in_softmax() const { return as_probabilities && !corrects(); }

  // The ranks that are sorted.
  OC_INLINE int ranks() const { return head ? head : width; }
};

// A question: whether the backend has a kernel for such a calibrator.
struct ServedSize {
  int width, head, segments;
  bool mixes;  // it has a matrix between classes
  DType dtype;
  OC_FIELDS(width, head, segments, mixes, dtype)
};

constexpr int kControls = 3;
constexpr int kClassWeights = kControls + 3;

template <class V, class Row>
class RankSlopes {
  using T = Lane<V>;
  static constexpr T kDeepest = 1e30, kLeastRatio = 1e-12, kWidestLog = 40;

 public:
  struct Knot {
    V scaled, held, bent, log;
  };

  OC_INLINE RankSlopes(const ServeRowsArgs& args, const Row& row)
      : args_(args), row_(row), top_(row.logit(0)) {
    const T* const weights = args.weights.as<T>();
    slope_ = exponential(clamp<T>(weights[0], -kWidestExponent<T>, kWidestExponent<T>));
    reach_ = magnitude(weights[1]), leak_ = magnitude(weights[2]), bend_ = magnitude(weights[3]);
    basis_ = weights + 4;
    row_edges_ = basis_ + args.segments * kControls;
    gap_edges_ = row_edges_ + 2 * args.row_ramps;
    row_weights_ = gap_edges_ + 2 * args.gap_ramps;
    gap_weights_ = row_weights_ + (args.row_ramps + 1) * kControls;

    // A masked knot takes the depth of the last other one.
    lowest_ = row.logit(rank(args.segments));
    if (row.any(is_masked(lowest_))) {
      for (int k = args.segments - 1; k >= 0; --k) {
        lowest_ = is_masked(lowest_) ? row.logit(rank(k)) : lowest_;
      }
    }
    find_controls(row_edges_, row_weights_);
  }

  // Knots from a file may be anything, and must stay inside the row.
  OC_INLINE int rank(int knot) const { return entry(knot, args_.ranks() - 1); }

  OC_INLINE Knot knot(int k) const {
    const V depth = top_ - greater(row_.logit(rank(k)), lowest_);
    // A row of masks alone has no depths.
    const V scaled = lesser(greater(depth, V{}) * slope_, splat<V>(kDeepest));
    const V held = scaled < reach_ ? scaled : reach_ + (scaled - reach_) * leak_;
    const V bent = bend_ ? held * bent_share(held * bend_) : held;
    return {scaled, held, bent, log_one_plus(bent)};
  }

  // The slope of segment k, which lies between these knots.
  OC_INLINE V slope(int k, const Knot& upper, const Knot& lower) const {
    const T* const basis = basis_ + k * kControls;
    V log = controls_[0] * basis[0] + controls_[1] * basis[1] + controls_[2] * basis[2];
    const V middle = (upper.log + lower.log) * T(0.5);
    for (int i = 0; i < args_.gap_ramps; ++i) {
      log += clamp(middle, gap_edges_[2 * i], gap_edges_[2 * i + 1]) * gap_weights_[i];
    }
    if (k < args_.class_gaps && args_.class_weights.data) {
      // Each holds the last control's weight, and then those for above, below and the bias.
      V above[4], below[4];
      row_.own(k, kControls - 1, above), row_.own(k + 1, kControls - 1, below);
      const V apart = T(1) + (lower.bent - upper.bent);
      log += above[1] + below[2] + (above[3] - below[3]) / (apart * apart);
    }

    const V slope = times_secant(exponential(clamp(log, -kWidestLog, kWidestLog)), upper, lower);
    return lesser(slope * slope_, splat<V>(kLargest<T>));
  }

  // From the gradient of the logarithm of each segment's slope to that of each knot's depth.
  // `knots[k]` is knot(k), which the caller may have kept.
  template <class Knots>
  OC_INLINE void pull_back(const Knots& knots, const V* by_segment, V* by_knot) const {
    const int segments = args_.segments;
    const auto inside = [](V v, const T* edges) { return (v >= edges[0]) & (v <= edges[1]); };
    // First to each knot's `log`.
    V controls[kControls] = {};
    for (int k = 0; k <= segments; ++k) by_knot[k] = V{};
    for (int k = 0; k < segments; ++k) {
      const V middle = (knots[k].log + knots[k + 1].log) * T(0.5);
      V rate{};
      for (int i = 0; i < args_.gap_ramps; ++i) {
        rate += inside(middle, gap_edges_ + 2 * i) ? splat<V>(gap_weights_[i] / 2) : V{};
      }
      by_knot[k] += rate * by_segment[k], by_knot[k + 1] += rate * by_segment[k];
      for (int c = 0; c < kControls; ++c) controls[c] += by_segment[k] * basis_[k * kControls + c];
    }
    for (int i = 0; i < args_.row_ramps; ++i) {
      const int k = entry(segments + 1 + i, segments);
      V pull{};
      for (int c = 0; c < kControls; ++c) pull += controls[c] * row_weights_[i * kControls + c];
      by_knot[k] += inside(knots[k].log, row_edges_ + 2 * i) ? pull : V{};
    }
    // Then to `bent`, which the classes' biases read too.
    for (int k = 0; k <= segments; ++k) by_knot[k] /= T(1) + knots[k].bent;
    for (int k = 0; args_.class_weights.data && k < lesser(args_.class_gaps, segments); ++k) {
      V above[4], below[4];
      row_.own(k, kControls - 1, above), row_.own(k + 1, kControls - 1, below);
      const V apart = T(1) + (knots[k + 1].bent - knots[k].bent);
      const V pull = by_segment[k] * T(2) * (above[3] - below[3]) / (apart * apart * apart);
      by_knot[k] += pull, by_knot[k + 1] -= pull;
    }
    // And then to `scaled`, of which each slope is also a secant.
    for (int k = 0; k <= segments; ++k) by_knot[k] *= tangent(knots[k]);
    for (int k = 0; (bend_ || leak_ != 1) && k < segments; ++k) {
      const Knot upper = knots[k], lower = knots[k + 1];
      const V gap = lower.scaled - upper.scaled;
      const V secant = times_secant(splat<V>(1), upper, lower);
      const auto has_length = (gap > 0) & (secant > 0);
      const V pull = by_segment[k] / gap;
      // With no length, it is the bend's own slope at the knot.
      const V bending = by_segment[k] * bend_ * tangent(upper);
      by_knot[k] -= has_length ? pull * (tangent(upper) / secant - T(1)) : bending;
      by_knot[k + 1] += has_length ? pull * (tangent(lower) / secant - T(1)) : V{};
    }
    for (int k = 0; k <= segments; ++k) by_knot[k] *= slope_;
  }

 private:
  OC_INLINE int entry(int i, int most) const {
    return static_cast<int>(lesser<uint64_t>(args_.knots.template as<int64_t>()[i], most));
  }

  // Multiplies by the slope of `bent` between two knots.
  OC_INLINE V times_secant(V slope, const Knot& upper, const Knot& lower) const {
    const V gap = lower.scaled - upper.scaled, held_gap = lower.held - upper.held;
    if (leak_ != 1) slope *= gap > 0 ? held_gap / gap : splat<V>(1);
    if (bend_) {
      const V tangent = T(1) / (T(1) + upper.held * bend_);
      slope *= tangent * bent_share(held_gap * tangent * bend_);
    }
    return slope;
  }

  // The slope of `bent` at a knot.
  OC_INLINE V tangent(const Knot& knot) const {
    return (knot.scaled < reach_ ? splat<V>(1) : splat<V>(leak_)) / (T(1) + knot.held * bend_);
  }

  // log(1 + r) / r
  static OC_INLINE V bent_share(V r) {
    const V ratio = clamp(r, kLeastRatio, kLargest<T>);
    return log_one_plus(ratio) / ratio;
  }

  OC_INLINE void find_controls(const T* edges, const T* weights) {
    const int ramps = args_.row_ramps;
    V first[4] = {};
    if (args_.class_weights.data) row_.own(0, 0, first);
    OC_UNROLL
    for (int c = 0; c < kControls; ++c) controls_[c] = first[c] + weights[ramps * kControls + c];
    V log{};
    OC_NO_UNROLL
    for (int i = 0, last = -1; i < ramps; ++i) {
      const int k = entry(args_.segments + 1 + i, args_.segments);
      if (k != last) log = knot(last = k).log;
      const V ramp = clamp(log, edges[2 * i], edges[2 * i + 1]);
      OC_UNROLL
      for (int c = 0; c < kControls; ++c) controls_[c] += ramp * weights[i * kControls + c];
    }
  }

  const ServeRowsArgs& args_;
  const Row& row_;
  const T *basis_, *row_edges_, *row_weights_, *gap_edges_, *gap_weights_;
  T slope_, reach_, leak_, bend_;
  V top_, lowest_, controls_[kControls];
};

}  // namespace oc
