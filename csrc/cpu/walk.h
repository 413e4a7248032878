// The gated cumulative sum and its gradient, over slabs in walk order (see core/walk.h).
//
// A Row's `y` is padded with masks. Both functions return the lanes whose row is spoiled.
#pragma once

#include "core/keys.h"
#include "core/walk.h"
#include "cpu/layout.h"
#include "cpu/stream.h"
#include "cpu/tuning.h"

namespace oc::OC_TARGET {

// The order repair: each distinct logit stands at least one rung under the one before, and a tie
// stands level with it. Adding the count of rungs so far makes that a running minimum.
template <class L, class V>
OC_INLINE V repair(V height, V last, Bits<V> distinct) {
  using K = Bits<V>;
  constexpr Direction kAway = Direction::kForward;
  const K rungs = L::template scan<kAway>(-distinct, Plus{}, 0);
  const K lifted = distinct ? ladder_key(height) + rungs : splat<K>(kLargest<K>);
  const K lowest = lesser(L::template scan<kAway>(lifted, Min{}, kLargest<K>), ladder_key(last));
  return from_ladder_key<V>(lowest - rungs);
}

// The walks take several vectors at a time, and finish each stage for all of them before the next.
// One vector's chain of stages is too long for the processor to overlap with many others.
constexpr int kWalkVectors = walk_vectors(kVectorBytes);

// Whether steps between these logits have finite gaps, and nothing here spoils a row. A sum is
// below infinity only if each of its terms is.
template <int kCount, class V>
OC_INLINE bool are_finite(Formula f, const V (&from)[kCount], const V (&to)[kCount],
                          const V (&m)[kCount]) {
  V sum{};
  OC_EACH(k, kCount) sum += magnitude(from[k] - to[k]) + m[k];
  return !f.square && !any(spoils_row(sum));
}

template <int kCount, class V>
OC_INLINE void activate(Formula f, const V (&m)[kCount], Activated<V> (&slopes)[kCount]) {
  if (f.softplus) {
    OC_EACH(k, kCount) slopes[k] = softplus(m[k]);
  } else {
    OC_EACH(k, kCount) slopes[k] = relu(m[k]);
  }
}

// The way down a slab, from its anchor.
template <class L>
class Descent {
  using V = typename L::V;

 public:
  OC_INLINE Descent(Formula f, V top, V offset)
      : f_(f),
        sum_(first_height(f, offset)),
        last_(on_ladder(first_height(f, offset))),
        last_y_(top) {}

  // Replaces the next kCount vectors of y by their results.
  template <int kCount>
  OC_INLINE void advance(Lane<V>* y, const Lane<V>* slab_m) {
    V from[kCount], to[kCount], m[kCount], heights[kCount];
    Activated<V> slopes[kCount];
    OC_EACH(k, kCount) {
      to[k] = load<V>(y + k * kLanesOf<V>), m[k] = load<V>(slab_m + k * kLanesOf<V>);
      from[k] = L::previous(last_y_, to[k]);
      last_y_ = to[k];
    }
    activate(f_, m, slopes);
    if (kCount > 1 && are_finite(f_, from, to, m)) {
      fall<true>({}, from, to, slopes, heights);
      OC_EACH(k, kCount) store(y + k * kLanesOf<V>, mirror(f_, heights[k]));
      return;
    }
    OC_EACH(k, kCount) spoiled_ |= spoils_row(to[k]) | spoils_row(m[k]);
    fall<false>(f_, from, to, slopes, heights);
    OC_EACH(k, kCount) store(y + k * kLanesOf<V>, result_at(f_, to[k], heights[k]));
  }

  OC_INLINE Bits<V> spoiled() const { return L::over_row(spoiled_, Min{}); }

 private:
  template <bool kFinite, int kCount>
  OC_INLINE void fall(Formula f, const V (&from)[kCount], const V (&to)[kCount],
                      const Activated<V> (&slopes)[kCount], V (&heights)[kCount]) {
    const auto step = [&](int k)
                          OC_INLINED { return Step<V, kFinite>(f, from[k], to[k], slopes[k]); };
    const auto misplaced = [&](int k, V last) OC_INLINED {
      const V before = L::previous(last, heights[k]);
      return step(k).distinct() ? heights[k] >= before : heights[k] != before;
    };
    OC_EACH(k, kCount) heights[k] = -step(k).drop();
    sum_.add(heights);
    OC_EACH(k, kCount) heights[k] = on_ladder(heights[k]);
    Bits<V> wrong{};
    OC_EACH(k, kCount) wrong |= misplaced(k, k ? heights[k - 1] : last_);
    if (any(wrong)) {
      OC_EACH(k, kCount) {
        if (any(misplaced(k, last_))) {
          heights[k] = repair<L>(heights[k], L::template carry<Direction::kForward>(last_),
                                 step(k).distinct());
        }
        last_ = heights[k];
      }
    }
    last_ = heights[kCount - 1];
  }

  Formula f_;
  RunningSum<L, Direction::kForward> sum_;
  V last_, last_y_;
  Bits<V> spoiled_{};
};

// The way back. Summing from the far end keeps a huge gap there from multiplying the rounding of
// the rest.
template <class L>
class Ascent {
  using V = typename L::V;
  using T = typename L::T;
  static constexpr int kStep = kLanes<T>;

 public:
  OC_INLINE Ascent(Formula f, const T* y, const T* m, T* grad, T* grad_m)
      : f_(f), y_(y), m_(m), grad_(grad), grad_m_(grad_m) {}

  // Takes the kCount vectors before `end`, the last one first.
  template <int kCount>
  OC_INLINE void advance(int end) {
    V from[kCount], to[kCount], m[kCount], beyond[kCount];
    Activated<V> slopes[kCount];
    OC_EACH(k, kCount) {
      const int i = end - (k + 1) * kStep;
      to[k] = load<V>(y_ + i), m[k] = load<V>(m_ + i), beyond[k] = load<V>(grad_ + i);
      from[k] = L::previous(k < kCount - 1 || i ? load<V>(y_ + i - kStep) : first_of<L>(y_), to[k]);
    }
    activate(f_, m, slopes);
    if (kCount > 1 && are_finite(f_, from, to, m)) {
      return climb<true>({false, false, f_.bottom, false, false}, end, from, to, slopes, beyond);
    }
    OC_EACH(k, kCount) {
      spoiled_ |= spoils_row(to[k]) | spoils_row(m[k]);
      beyond[k] = is_masked(to[k]) ? V{} : beyond[k];
    }
    climb<false>(f_, end, from, to, slopes, beyond);
  }

  // Writes the offset's gradient, and returns the spoiled lanes.
  OC_INLINE Bits<V> finish() const {
    memcpy(grad_m_, &total_, L::kRows * sizeof(T));
    return L::over_row(spoiled_, Min{});
  }

 private:
  template <bool kFinite, int kCount>
  OC_INLINE void climb(Formula f, int end, const V (&from)[kCount], const V (&to)[kCount],
                       const Activated<V> (&slopes)[kCount], V (&beyond)[kCount]) {
    sum_.add(beyond);
    OC_EACH(k, kCount) {
      const int i = end - (k + 1) * kStep;
      const Step<V, kFinite> step(f, from[k], to[k], slopes[k]);
      V pull = rounded(step.pull(beyond[k]));
      // No step reaches position 0.
      if (k == kCount - 1 && i == 0) pull = iota<V>() < T{L::kRows} ? V{} : pull;
      store(grad_ + i, pull - L::next(pull, later_pull_));
      store(grad_m_ + i, step.grad_m(beyond[k]));
      later_pull_ = pull;
    }
    total_ = beyond[kCount - 1];
  }

  Formula f_;
  const T *y_, *m_;
  T *grad_, *grad_m_;
  RunningSum<L, Direction::kBackward> sum_{V{}};
  V total_{}, later_pull_{};
  Bits<V> spoiled_{};
};

// `y` is replaced by the results.
template <class L, class T>
OC_OUTLINE Bits<Vec<T>> walk_forward(Formula f, int size, T* y, const T* m, Stream ahead) {
  constexpr int kStep = kLanes<T>;
  Descent<L> descent(f, first_of<L>(y), first_of<L>(m));
  int i = 0;
  for (; i + kWalkVectors * kStep <= size; i += kWalkVectors * kStep) {
    OC_EACH(k, kWalkVectors) ahead.fetch();
    descent.template advance<kWalkVectors>(y + i, m + i);
  }
  for (; i < size; i += kStep) {
    ahead.fetch();
    descent.template advance<1>(y + i, m + i);
  }
  return descent.spoiled();
}

// `grad` is replaced by the gradient for y.
template <class L, class T>
OC_OUTLINE Bits<Vec<T>> walk_backward(Formula f, int size, const T* y, const T* m, T* grad,
                                      T* grad_m, Stream ahead, Stream also) {
  constexpr int kStep = kLanes<T>;
  Ascent<L> ascent(f, y, m, grad, grad_m);
  for (; size % (kWalkVectors * kStep); size -= kStep) {
    ahead.fetch(), also.fetch();
    ascent.template advance<1>(size);
  }
  for (; size; size -= kWalkVectors * kStep) {
    OC_EACH(k, kWalkVectors) ahead.fetch(), also.fetch();
    ascent.template advance<kWalkVectors>(size);
  }
  return ascent.finish();
}

}  // namespace oc::OC_TARGET
