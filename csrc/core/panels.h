// An integral from zero that never decreases, whatever positive values its integrand takes.
//
// The panels do not move. Each adds its width times a mean by Simpson's rule, which is the
// Clenshaw-Curtis rule of three nodes. The panel that holds the limit is crossed by the rational
// quadratic of Gregory and Delbourgo: it has that area, starts and ends with the integrand's own
// slope, and rises in between. Past the last edge the integral is a line.
//
// Distances and integrals count away from zero, on either side, so they are never negative.
#pragma once

#include <cmath>

#include "core/number.h"

namespace oc {

// Panels are `panel_width` wide up to twice `density` of them, and from there on `density` panels
// fill each octave. Every edge is exact in float32.
struct Grid {
  int density;
  double panel_width, last_edge;
};

// One panel, and the way to the next. The line is a panel of no width at the last edge. So is the
// opening, with which a walk starts: it only reads the integrand at the first panel's left edge.
// V is a number, or a vector of them with a walk in each lane.
template <class V>
class Stride {
 public:
  Stride() = default;

  OC_INLINE explicit Stride(const Grid& grid)
      : start(0),
        end(0),
        opening_(1),
        width_(grid.panel_width),
        doubles_at_(2 * grid.density * width_),
        last_edge_(grid.last_edge) {}

  OC_INLINE V middle() const { return (start + end) / 2; }
  OC_INLINE auto is_panel() const { return opening_ == 0; }
  OC_INLINE auto is_line() const { return is_panel() & (start == last_edge_); }

  // Moves on to the next panel, but not where `stays` holds.
  template <class Mask>
  OC_INLINE void advance(Mask stays) {
    const V now = end, factor = now >= doubles_at_ ? splat<V>(2) : splat<V>(1);
    start = stays ? start : now;
    opening_ = stays ? opening_ : V{};
    width_ = stays ? width_ : width_ * factor;
    doubles_at_ = stays ? doubles_at_ : doubles_at_ * factor;
    end = stays ? now : lesser(now + width_, last_edge_);
  }

  OC_INLINE Stride next() const {
    Stride next = *this;
    next.advance(V{} != V{});
    return next;
  }

  // Moves an opening to the panel that holds `distance`.
  OC_INLINE void skip_to(V distance) {
    for (Stride ahead = next(); ahead.end <= distance && !ahead.is_line(); ahead = ahead.next()) {
      *this = ahead;
    }
    start = end, opening_ = 1;
  }

  V start, end;

 private:
  V opening_, width_, doubles_at_, last_edge_;
};

// Simpson's weights.
template <class T>
constexpr Lane<T> kEdgeWeight = Lane<T>(1) / 6;
template <class T>
constexpr Lane<T> kMiddleWeight = Lane<T>(4) / 6;

// Under this a divisor's gradient would overflow.
template <class T>
constexpr T kLeastDivisor = 64 * std::numeric_limits<T>::min();

// Gradients for what a Crossing is made of.
template <class T>
struct CrossingGradient {
  T along, left, mean, right;
};

// Where in its panel a limit lies. The backward pass reads these, as kCrossingSize numbers each.
template <class T>
struct Crossing {
  T side;  // -1 or 1, and 0 if an inverse has no root
  T start, width, along;
  T total;              // the integral up to the start
  T left, mean, right;  // of the integrand

  // As one rounds it, each operation moves with `along` in one direction only. So does the result.
  OC_INLINE T integral(T next_total) const {
    if (width == 0) return total + (left == 0 ? 0 : left * along);
    const T rest = width - along;
    const T crossed = width * mean / (1 + (rest / along + b()) / (along / rest + a()));
    return lesser(next_total, total + crossed);
  }

  OC_INLINE T slope() const { return width == 0 ? left : mean * Shape(*this).slope; }

  // The `along` at which the integral has this value, or else the nearer edge.
  OC_INLINE T solve(T value) const {
    const T missing = greater(T(0), value - total);
    if (width == 0) return missing / left;
    if (missing == 0) return 0;
    const T share = missing / (width * mean);
    if (share >= 1) return width;
    // A quadratic in along / rest, whose positive root is taken in the form that does not cancel.
    const T linear = a() * (1 - share) - b() * share;
    const T far = std::sqrt(linear * linear + 4 * share * (1 - share)) + magnitude(linear);
    return width * (linear >= 0 ? 2 * share / (2 * share + far) : far / (far + 2 - 2 * share));
  }

  OC_INLINE CrossingGradient<T> backward(T grad_integral, T grad_slope) const {
    if (width == 0) return {grad_integral * left, grad_integral * along + grad_slope, 0, 0};
    const Shape s(*this);
    const T for_share = grad_integral * width, for_slope = grad_slope * s.inverse;
    const T common = for_share * s.share + 2 * grad_slope * s.slope;
    const T for_a = ((for_share - common) * s.both + for_slope * s.rest * s.rest) * s.inverse;
    const T for_b = (for_slope * s.done * s.done - common * s.both) * s.inverse;
    const T turn = s.rest - s.done;
    const T bend = (s.b * s.done + turn - s.a * s.rest) * s.inverse - s.slope * s.excess * turn;
    return {mean * (grad_integral * s.slope + 2 * for_slope * bend / width), for_a,
            for_share * s.share + grad_slope * s.slope - s.a * for_a - s.b * for_b, for_b};
  }

  // The integrand at both edges, as multiples of its mean. Neither can pass 6.
  OC_INLINE T a() const { return left / greater(kLeastDivisor<T>, mean); }
  OC_INLINE T b() const { return right / greater(kLeastDivisor<T>, mean); }

  // The same curve over a panel of width and area 1, in a form that has derivatives at the edges.
  struct Shape {
    OC_INLINE explicit Shape(const Crossing& crossing)
        : a(crossing.a()),
          b(crossing.b()),
          excess(a + b - 2),
          done(crossing.along / crossing.width),
          rest(1 - done),
          both(done * rest),
          inverse(1 / (1 + excess * both)),
          share((done * done + a * both) * inverse),
          slope((b * done * done + 2 * both + a * rest * rest) * inverse * inverse) {}

    T a, b, excess, done, rest, both, inverse, share, slope;
  };
};

constexpr int kCrossingSize = 8;
static_assert(sizeof(Crossing<float>) == kCrossingSize * sizeof(float));

}  // namespace oc
