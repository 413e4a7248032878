// The default calibrator on a slab that is already sorted: slopes, walk, masks and softmax.
#pragma once

#include "core/arena.h"
#include "core/serving.h"
#include "cpu/records.h"
#include "cpu/tuning.h"
#include "cpu/walk.h"

namespace oc::OC_TARGET {

inline bool takes_tiles(const ServeRowsArgs& args) {
  return args.width <= (args.classes_last ? kTileWidth : kStridedTileWidth);
}

template <class L>
class SortedSlab {
  using T = typename L::T;
  using V = typename L::V;
  static constexpr int kRows = L::kRows, kStep = kLanes<T>;

 public:
  // A Tile works out the slopes of all its rows at once, and a Row those of its one.
  using Rows = std::conditional_t<kRows == 1, T, V>;

  // The slabs have room for a few vectors after them, as those of Slabs do.
  SortedSlab(Arena& arena, const ServeRowsArgs& args)
      : args_(args),
        reading_(args),
        count_(args.ranks() * kRows),
        size_(ceil_div(count_, kStep) * kStep) {
    const size_t room = size_ + 5 * kStep;
    scores = arena.take<T>(room), results = arena.take<T>(room), slopes_ = arena.take<T>(room);
    order = arena.take<int32_t>(room);
  }

  // Fills `results` but for the masks' places, and returns the lanes whose row is spoiled.
  Bits<V> walk(Stream ahead = {}) {
    find_slopes();
    if (kRows == 1) store(scores + count_, splat<V>(-kInfinity<T>));
    for (int i = 0; i < size_; i += kStep) store(results + i, reading_.walked(load<V>(scores + i)));
    if (kRows == 1) store(results + count_, splat<V>(-kInfinity<T>));
    if (args_.probabilities) take_secants();
    return walk_forward<L>({}, size_, results, slopes_, ahead);
  }

  // The slope under the last rank, which is that of a head's tail.
  T last_slope() const { return slopes_[count_]; }

  // Finishes the logits, and returns the least that is no mask's.
  V lift_top() {
    const V top = first_of<L>(scores);
    V lowest{};
    for (int i = 0; i < size_; i += kStep) {
      const V score = load<V>(scores + i);
      const V result = reading_.result(score, top, load<V>(results + i));
      lowest = reading_.masks(score) ? lowest : Min{}(result, lowest);
      store(results + i, result);
    }
    return L::over_row(lowest, Min{});
  }

  void sink_masks(V lowest) {
    if (!OC_TARGET::any(reading_.masks(V{} + load<Rows>(scores + count_ - kRows)))) return;
    for (int i = 0; i < size_; i += kStep) {
      store(results + i, reading_.sunk(load<V>(scores + i), load<V>(results + i), lowest));
    }
  }

  // In place of lift_top and sink_masks.
  void softmax() {
    const V top = first_of<L>(scores), highest = reading_.result(top, top, V{});
    V sum{};
    for (int i = 0; i < size_; i += kStep) {
      const V result = reading_.result(load<V>(scores + i), top, load<V>(results + i));
      const V mass = exp_negative(result - highest);
      sum += mass;
      store(results + i, mass);
    }
    const V share = T(1) / L::over_row(sum, Plus{});
    for (int i = 0; i < size_; i += kStep) store(results + i, load<V>(results + i) * share);
  }

  // What RankSlopes reads.
  OC_INLINE Rows logit(int rank) const { return reading_.logit(load<Rows>(scores + rank * kRows)); }

  OC_INLINE void own(int rank, int column, Rows (&weights)[4]) const {
    const T* const table = args_.class_weights.template as<T>() + column;
    const int32_t* const classes = order + rank * kRows;
    const auto record = [=](int lane) { return table + size_t(classes[lane]) * kClassWeights; };
    if constexpr (kRows == 1) {
      memcpy(weights, record(0), sizeof weights);
    } else {
      load_records(record, weights);
    }
  }

  template <class Lanes>
  static OC_INLINE bool any(Lanes lanes) {
    if constexpr (kRows == 1) {
      return lanes;
    } else {
      return OC_TARGET::any(lanes);
    }
  }

  T *scores, *results;
  int32_t* order;

 private:
  // The walk wants its offset first, and then the slope of the step that reaches each rank.
  void find_slopes() {
    const RankSlopes<Rows, SortedSlab> slopes(args_, *this);
    store(slopes_, splat<V>(-kMargin<T>));
    auto upper = slopes.knot(0);
    for (int k = 0, at = kRows, last = args_.segments - 1; k <= last; ++k) {
      const auto lower = slopes.knot(k + 1);
      const V slope = slopes.slope(k, upper, lower) - V{};
      const int end = k < last ? (slopes.rank(k + 1) + 1) * kRows : size_ + kRows;
      for (int i = at; i < end; i += kStep) store(slopes_ + i, slope);
      at = greater(at, end), upper = lower;
    }
  }

  void take_secants() {
    const T offset = slopes_[0], last = last_slope();
    V last_logit{}, last_walked{};
    for (int i = 0; i < size_; i += kStep) {
      const V logit = reading_.logit(load<V>(scores + i)), walked = load<V>(results + i);
      store(slopes_ + i,
            reading_.secant(load<V>(slopes_ + i), L::previous(last_logit, logit) - logit,
                            L::previous(last_walked, walked) - walked));
      last_logit = logit, last_walked = walked;
    }
    for (int lane = 0; lane < kRows; ++lane) slopes_[lane] = offset;
    slopes_[count_] = last;
  }

  const ServeRowsArgs& args_;
  const Reading<T> reading_;
  int count_, size_;
  T* slopes_;
};

}  // namespace oc::OC_TARGET
