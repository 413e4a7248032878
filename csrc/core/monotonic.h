// One element of a monotonic network, offset + scale * integral, on the panels of core/panels.h.
//
// An element walks away from zero, a panel a step. Its kernel evaluates the integrand at middle()
// and end(), for many walks at once, and calls step() until that says the walk has arrived.
// Walks are made and finished one at a time. In between, T may be a vector with one in each lane,
// so all their members have that type. A walk that has arrived, or is all zeros, stays where it is.
#pragma once

#include "core/integrand.h"
#include "core/panels.h"

namespace oc {

// With kBoth, `out` and `grad` hold `count` values and then as many derivatives.
OC_ENUM(Result, kValue, kDerivative, kBoth, kInverse)

// `floor` is one number, which is added to the integrand.
// `affine` holds an offset and the scale's logarithm for each context. `rows` is each element's row
// of it and of `shift`, and is absent if there is no context. Their gradients have a row for each
// element. The forward pass writes `crossings` if it is there, and the backward pass reads it.
struct MonotonicArgs : NetworkArgs {
  Result result;
  Grid grid;
  Array x, affine, floor, rows, crossings, out, grad_x, grad_affine;
  OC_NETWORK_FIELDS(result, grid.density, grid.panel_width, grid.last_edge, x, affine, floor, rows,
                    crossings, out, grad_x, grad_affine)

  // About how many nodes an element at 2 takes, which is what a kernel's design goes by. An inverse
  // must get the design of the value, so that it rounds as that does.
  int usual_nodes() const { return result == Result::kDerivative ? 4 : 4 * grid.density; }

  OC_INLINE int64_t row(int64_t element) const {
    return rows.data ? rows.as<int64_t>()[element] : 0;
  }

  template <class T>
  OC_INLINE T offset(int64_t row) const {
    return affine.as<T>()[2 * row];
  }

  template <class T>
  OC_INLINE T scale(int64_t row) const {
    const T logarithm = affine.as<T>()[2 * row + 1], small = exp_negative(-magnitude(logarithm));
    return logarithm > 0 ? 1 / small : small;
  }
};

// A question: the numbers that `crossings` holds for each element.
static inline size_t crossing_size(const MonotonicArgs&) { return kCrossingSize; }

// Where a panel rises by fewer roundings than this, each value is taken over a stretch of it, which
// a closed form cannot see. The inverse finds that stretch's near end by halving the panel.
constexpr int kFlatRise = 4096, kHalvings = 14;

template <class T>
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

template <class T>
class Nodes {
 public:
  OC_INLINE T middle() const { return side_ * stride_.middle(); }
  OC_INLINE T end() const { return side_ * stride_.end; }

 protected:
  Stride<T> stride_;
  T side_;
};

template <class T>
class ForwardWalk : public Nodes<T> {
  using Nodes<T>::side_;
  using Nodes<T>::stride_;

 public:
  ForwardWalk() = default;

  OC_INLINE ForwardWalk(const MonotonicArgs& args, int64_t element)
      : total_(0), next_total_(0), left_(0), mean_(0), right_(0) {
    const int64_t row = args.row(element);
    const T x = args.x.as<T>()[element], offset = args.offset<T>(row);
    side_ = 1 - 2 * (x < (args.result == Result::kInverse ? offset : 0));
    goal_ = side_ * x, base_ = side_ * offset, scale_ = args.scale<T>(row);
    stride_ = Stride<T>(args.grid);
    if (args.result == Result::kDerivative) stride_.skip_to(goal_);
  }

  OC_INLINE auto step(const MonotonicArgs& args, T at_middle, T at_end) {
    const Lane<T> floor = *args.floor.as<Lane<T>>();
    at_middle += floor, right_ = at_end + floor;
    mean_ = multiply_add(at_middle, splat<T>(kMiddleWeight<T>), (left_ + right_) * kEdgeWeight<T>);
    next_total_ = multiply_add(stride_.end - stride_.start, mean_, total_);
    // The inverse rounds as the forward pass does, so a value which that gave always has a root.
    const auto goes_on =
        args.result == Result::kInverse ? height(next_total_) < goal_ : stride_.end <= goal_;
    const auto arrived = stops(goes_on);
    total_ = arrived ? total_ : next_total_;
    left_ = arrived ? left_ : right_;
    stride_.advance(arrived);
    return arrived;
  }

  // A step that reads no integrand, and so cannot know where an inverse arrives before the line.
  OC_INLINE bool look_ahead(const MonotonicArgs& args) {
    const bool arrived = stops(args.result == Result::kInverse || stride_.end <= goal_);
    stride_.advance(false);
    return arrived;
  }

  OC_INLINE void write(const MonotonicArgs& args, int64_t element) const {
    const T start = stride_.start, width = stride_.end - start;
    Crossing<T> crossing{side_, start, width, goal_ - start, total_, left_, mean_, right_};
    T* const out = args.out.as<T>() + element;
    if (args.result == Result::kInverse) {
      crossing.along = solve(crossing);
      const bool found = crossing.along <= kLargest<T> && goal_ <= kLargest<T>;
      *out = found ? side_ * (start + crossing.along) : kNaN<T>;
      if (!found) crossing = {};
    } else if (args.result == Result::kDerivative) {
      *out = derivative(crossing);
    } else {
      *out = side_ * height(crossing.integral(next_total_));
      if (args.result == Result::kBoth) out[args.count] = derivative(crossing);
    }
    if (args.crossings.data) args.crossings.as<Crossing<T>>()[element] = crossing;
  }

 private:
  template <class Mask>
  OC_INLINE auto stops(Mask goes_on) const {
    return stride_.is_line() | (stride_.is_panel() & (goes_on == 0));
  }

  OC_INLINE T solve(Crossing<T> crossing) const {
    if (goal_ == base_) return 0;
    const T rounding = kEpsilon<T> * (magnitude(goal_) + magnitude(base_));
    const bool is_flat = scale_ * (next_total_ - total_) < kFlatRise * rounding;
    if (!is_flat || crossing.width == 0) return crossing.solve((goal_ - base_) / scale_);
    T near = stride_.start, far = stride_.end;
    OC_NO_UNROLL
    for (int i = 0; i < kHalvings; ++i) {
      const T middle = (near + far) / 2;
      crossing.along = middle - stride_.start;
      const bool falls_short = height(crossing.integral(next_total_)) < goal_;
      near = falls_short ? middle : near, far = falls_short ? far : middle;
    }
    return far - stride_.start;
  }

  OC_INLINE T height(T integral) const { return multiply_add(scale_, integral, base_); }
  OC_INLINE T derivative(const Crossing<T>& crossing) const { return scale_ * crossing.slope(); }

  T goal_, base_, scale_;  // the input and the offset, both times the side
  T total_, next_total_, left_, mean_, right_;
};

// Gives each node the gradient for the integrand's value there.
template <class T>
class BackwardWalk : public Nodes<T> {
  using Nodes<T>::side_;
  using Nodes<T>::stride_;

 public:
  BackwardWalk() = default;

  // With `writes`, it also writes the element's gradients that do not go through the integrand.
  OC_INLINE BackwardWalk(const MonotonicArgs& args, int64_t element, int64_t row, bool writes) {
    const Crossing<T> crossing = args.crossings.as<Crossing<T>>()[element];
    const T* const grad = args.grad.as<T>() + element;
    const T scale = args.scale<T>(row), derivative = scale * crossing.slope();
    T for_value = 0, for_derivative = 0;
    if (args.result == Result::kInverse) {
      // The root moves so that its value stays at the input.
      if (crossing.side != 0) for_value = -*grad / greater(kLeastDivisor<T>, derivative);
    } else if (args.result == Result::kDerivative) {
      for_derivative = *grad;
    } else {
      for_value = *grad;
      if (args.result == Result::kBoth) for_derivative = grad[args.count];
    }

    side_ = crossing.side, last_start_ = crossing.start;
    for_integral_ = for_value * side_ * scale;
    last_ = crossing.backward(for_integral_, for_derivative * scale);
    stride_ = Stride<T>(args.grid);
    if (args.result == Result::kDerivative) stride_.skip_to(last_start_);
    if (!writes) return;
    args.grad_x.as<T>()[element] =
        args.result == Result::kInverse ? -for_value : side_ * last_.along;
    if (!args.grad_affine.data) return;
    T* const grad_affine = args.grad_affine.as<T>() + 2 * element;
    grad_affine[0] = for_value;
    grad_affine[1] = for_integral_ * crossing.integral(kInfinity<T>) + for_derivative * derivative;
  }

  OC_INLINE T for_middle() const { return for_mean(stride_) * kMiddleWeight<T>; }

  // An edge counts in the means on both its sides.
  OC_INLINE T for_end() const {
    const Stride<T> next = stride_.next();
    const T beyond = for_mean(next) * kEdgeWeight<T> + (is_last(next) ? last_.left : T{});
    return for_mean(stride_) * kEdgeWeight<T> + (is_last(stride_) ? last_.right : beyond);
  }

  OC_INLINE auto step() {
    const auto arrived = is_last(stride_);
    stride_.advance(arrived);
    return arrived;
  }

 private:
  OC_INLINE auto is_last(const Stride<T>& stride) const {
    return stride.is_line() | (stride.is_panel() & (stride.start >= last_start_));
  }

  OC_INLINE T for_mean(const Stride<T>& stride) const {
    return is_last(stride) ? last_.mean : for_integral_ * (stride.end - stride.start);
  }

  T last_start_, for_integral_;
  CrossingGradient<T> last_;
};

}  // namespace oc
