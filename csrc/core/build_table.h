// The table of a `Diagonal` (see core/table.h), from its network's integrals over the panels.
// order_calib/reference/table.py is the same in PyTorch.
//
// A panel's slope is the base slope times the network's mean there. The values are running sums of
// the panels' rises, outward from the knot that is nearest to zero. The threads of a Group each
// take a stretch of the panels. It has member(), size() and scan(), as in cuda/group.cuh.
#pragma once

#include "core/arena.h"
#include "core/integrand.h"

namespace oc {

// `count` is that of the panels. The network sees their edges from `first_edge` on, `edge_step`
// apart. The forward pass writes `table`. The backward pass reads it, and its gradient in `grad`.
struct TableArgs : IntegralArgs {
  int first_knot;
  double step, slope, first_edge, edge_step;
  Array table;
  OC_NETWORK_FIELDS(nodes, rule, first_knot, step, slope, first_edge, edge_step, table)
};

// What passes between the steps.
template <class T>
struct PanelBuffers {
  PanelBuffers(Arena& arena, int64_t count)
      : edges(arena.take<T>(count + 1)),
        areas(arena.take<T>(count)),
        unused(arena.take<T>(count)) {}

  // The step in the middle, which integrates over each panel.
  IntegralArgs integrals(const TableArgs& table) const {
    IntegralArgs args = table;
    args.lower.data = edges;
    args.upper.data = edges + 1;
    args.out.data = areas;
    if (args.grad.data) args.grad.data = areas;
    args.grad_lower.data = unused;
    args.grad_upper.data = unused;
    return args;
  }

  T* edges;
  T* areas;   // and then the slopes, or backward the areas' gradient
  T* unused;  // the gradient for the edges
};

template <class T, class Group>
class TableBuilder {
  // The square root of the largest number, so that a slope times a logit stays finite.
  static constexpr T kSteepest = sizeof(T) == 4 ? 0x1.fffffep63 : 0x1.fffffffffffffp511;

 public:
  OC_INLINE TableBuilder(const TableArgs& args, const PanelBuffers<T>& buffers, const Group& group)
      : args_(args),
        buffers_(buffers),
        group_(group),
        step_(args.step),
        base_(static_cast<T>(args.slope)),
        first_edge_(static_cast<T>(args.first_edge)),
        edge_step_(static_cast<T>(args.edge_step)),
        count_(static_cast<int>(args.count)),
        zero_(lesser(greater(-args.first_knot, 0), count_)),
        first_(lesser(group.member() * ceil_div(count_, group.size()), count_)),
        end_(lesser(first_ + ceil_div(count_, group.size()), count_)),
        middle_(lesser(greater(zero_, first_), end_)) {}

  OC_INLINE void place_edges() const {
    T* const edges = buffers_.edges;
    for (int i = group_.member(); i <= count_; i += group_.size()) edges[i] = edge(i);
  }

  // Entry i + 1 has the value at panel i's left knot, and its slope.
  OC_INLINE void fill() const {
    Entry* const table = args_.table.as<Entry>();
    T* const slopes = buffers_.areas;
    for (int i = first_; i < end_; ++i) slopes[i] = lesser(kSteepest, slopes[i] / width(i) * base_);

    const auto rise = [&](int i) { return slopes[i] * step_; };
    const double origin = (args_.first_knot + zero_) * step_ * args_.slope;
    double below = origin - before<Direction::kBackward>(first_, middle_, rise);
    double above = origin + before<Direction::kForward>(middle_, end_, rise);
    for (int i = middle_ - 1; i >= first_; --i) {
      below -= rise(i);
      table[i + 1] = {static_cast<T>(below), slopes[i]};
    }
    for (int i = middle_; i < end_; ++i) {
      table[i + 1] = {static_cast<T>(above), slopes[i]};
      above += rise(i);
    }

    // Sums that threads take in their own orders can round a later knot below an earlier one.
    const T own_highest = first_ < end_ ? table[end_].value : -kInfinity<T>;
    const T least =
        group_.template scan<Direction::kForward>(own_highest, Highest{}, -kInfinity<T>);
    for (int i = first_; i < end_ && table[i + 1].value < least; ++i) table[i + 1].value = least;
    if (first_ == end_) return;
    if (first_ == 0) table[0] = {table[1].value, base_};
    if (end_ == count_) table[count_ + 1] = {greater(least, static_cast<T>(above)), base_};
  }

  // From the table's gradient to that of the areas. A rise moves every knot that lies beyond it.
  OC_INLINE void pull_back() const {
    const Entry* const table = args_.table.as<Entry>();
    const Entry* const grad = args_.grad.as<Entry>();
    T* const pulls = buffers_.areas;
    const auto left = [&](int i) -> double { return grad[i + 1].value; };
    const auto right = [&](int i) -> double { return grad[i + 2].value; };
    double below = grad[0].value + before<Direction::kForward>(first_, middle_, left);
    double above = before<Direction::kBackward>(middle_, end_, right);
    for (int i = first_; i < middle_; ++i) {
      below += left(i);
      pulls[i] = static_cast<T>(-below * step_);
    }
    for (int i = end_ - 1; i >= middle_; --i) {
      above += right(i);
      pulls[i] = static_cast<T>(above * step_);
    }
    for (int i = first_; i < end_; ++i) {
      const T for_area = (grad[i + 1].slope + pulls[i]) * base_ / width(i);
      pulls[i] = table[i + 1].slope == kSteepest ? 0 : for_area;
    }
  }

 private:
  struct Entry {
    T value, slope;
  };

  struct Highest {
    OC_INLINE T operator()(T a, T b) const { return greater(a, b); }
  };

  OC_INLINE T edge(int i) const { return multiply_add<T>(i, edge_step_, first_edge_); }

  OC_INLINE T width(int panel) const { return edge(panel + 1) - edge(panel); }

  // The sum of the terms that the threads before this one have, in that direction.
  template <Direction kDirection, class Term>
  OC_INLINE double before(int first, int end, Term term) const {
    if (group_.size() == 1) return 0;
    double own = 0;
    for (int i = first; i < end; ++i) own += term(i);
    return group_.template scan<kDirection>(own, Plus{}, 0.0);
  }

  const TableArgs& args_;
  const PanelBuffers<T>& buffers_;
  const Group& group_;
  const double step_;
  const T base_, first_edge_, edge_step_;
  const int count_, zero_;  // zero_ is the knot that the sums start from
  const int first_, end_;   // this thread's panels
  const int middle_;        // the first of those that lies above that knot
};

}  // namespace oc
