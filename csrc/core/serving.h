// What the default calibrator does around the walk. order_calib/reference/serving.py is the same in
// PyTorch.
//
// The walk goes down the scores themselves, even if they are probabilities, because a logarithm
// would merge neighbouring floats. It starts a margin under 0, and the top is then lifted to 0.
#pragma once

#include "core/module.h"
#include "core/rank_slopes.h"

namespace oc {

// The same rows, for the code that moves them.
OC_INLINE RowArgs describe_rows(const ServeRowsArgs& args) {
  RowArgs rows{};
  rows.kernel = RowKernel::kOrderPreserving;
  rows.outer = args.outer, rows.inner = args.inner, rows.width = args.width;
  rows.classes_last = args.classes_last;
  rows.x = {args.x, args.width * args.inner, args.inner, 1};
  rows.out = {args.out, args.width * args.inner, args.inner, 1};
  return rows;
}

template <class T>
class Reading {
  // Scaled up by this, no gap between probabilities is so small that its secant overflows.
  static constexpr T kLift = 0x1p64;

 public:
  OC_INLINE explicit Reading(const ServeRowsArgs& args)
      : probabilities_(args.probabilities),
        level_(probabilities_ ? -kInfinity<T> : static_cast<T>(args.mask_level)) {}

  template <class V>
  OC_INLINE auto masks(V score) const {
    return score <= level_;
  }

  template <class V>
  OC_INLINE V logit(V score) const {
    if (probabilities_) return log_probability(score);
    return masks(score) ? splat<V>(-kInfinity<T>) : score;
  }

  // What the walk goes down. A probability well under 0 spoils its row.
  template <class V>
  OC_INLINE V walked(V score) const {
    if (probabilities_) return score < -kOvershoot<T> ? splat<V>(kNaN<T>) : score * kLift;
    return logit(score);
  }

  // Turns a slope of logits into one of walked probabilities.
  template <class V>
  static OC_INLINE V secant(V slope, V fall_of_logit, V fall_of_walked) {
    const V secant = lesser(slope * (fall_of_logit / fall_of_walked), splat<V>(kLargest<T>));
    return fall_of_walked > 0 ? secant : V{};
  }

  // The result for a score, from the walk's. A mask stays as it is.
  template <class V>
  OC_INLINE V result(V score, V top, V walked) const {
    return masks(score) ? score : (score == top ? V{} : walked);
  }

  // Puts a mask under `lowest`, which is the least result of any other score, or 0.
  template <class V>
  OC_INLINE V sunk(V score, V result, V lowest) const {
    return masks(score) ? lesser(score, just_under(lowest) - kMaskDepth<V>) : result;
  }

 private:
  bool probabilities_;
  T level_;
};

// Turns the gradients of a whole row's results into those of its logits, by rank and in place. V is
// a number, or a vector with a row in each lane.
//
// The Row has logit(rank), grad(rank) and set_grad(rank, value). Its start(k) is segment k's first
// rank, which knots from a file that fall cannot lower, and start(segments) is the last rank. It
// also has the `knots`, and room for a V for each in `by_segment` and in `by_knot`.
template <class V, class Slopes, class Row>
OC_INLINE void climb(const Slopes& slopes, int segments, const Row& row) {
  // A gap lowers every result under it.
  V under{}, last_pull{};
  for (int k = segments - 1, rank = row.start(segments); k >= 0; --k) {
    const V slope = slopes.slope(k, row.knots[k], row.knots[k + 1]);
    V by_log_slope{};
    for (const int start = row.start(k); rank > start; --rank) {
      const auto masked = is_masked(row.logit(rank));
      under += masked ? V{} : row.grad(rank);
      const V pull = under * slope;
      const V gap = lesser(row.logit(rank - 1) - row.logit(rank), splat<V>(kLargest<V>));
      by_log_slope -= masked ? V{} : pull * gap;
      row.set_grad(rank, pull - last_pull);
      last_pull = pull;
    }
    row.by_segment[k] = by_log_slope;
  }

  // A depth is the top less a knot's logit. A masked knot has the depth of the one above.
  slopes.pull_back(row.knots, row.by_segment, row.by_knot);
  V top = -last_pull, carried{};
  for (int k = segments; k >= 0; --k) {
    const int rank = slopes.rank(k);
    const V pull = carried + row.by_knot[k];
    carried = is_masked(row.logit(rank)) ? pull : V{};
    if (!rank) continue;
    row.set_grad(rank, row.grad(rank) - (pull - carried));
    top += pull - carried;
  }
  row.set_grad(0, top);
}

// The rest of a row, under the last score of its head.
template <class T>
struct ServedTail {
  template <class V>
  OC_INLINE V result(const Reading<T>& reading, V score) const {
    const V gap = lesser(edge_logit - reading.logit(score), splat<V>(kLargest<T>));
    const V line = multiply_add(gap, splat<V>(-slope), splat<V>(base));
    const V live = score < edge ? lesser(line, splat<V>(just_under(base))) : splat<V>(base);
    return reading.masks(score) ? score : live;
  }

  T edge, edge_logit, base, slope;
};

}  // namespace oc
