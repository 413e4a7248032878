// A monotonic network. Each lane walks one element's panels, and takes the next element as soon as
// it arrives, so an element far from zero holds up no other.
#include "core/monotonic.h"

#include "core/entry.h"
#include "cpu/flat_parameters.h"
#include "cpu/integrand.h"
#include "cpu/sweep.h"

namespace oc::OC_TARGET {
namespace {

// The lanes' float32 sums take this many panels before they move to float64.
constexpr int kStepsASum = 32;

// A walk in each lane of a batch.
template <template <class> class Walk, class T>
struct Walks {
  static constexpr int kMembers = sizeof(Walk<T>) / sizeof(T);
  static_assert(sizeof(Walk<Vec<T>>) == kMembers * sizeof(Vec<T>));

  OC_INLINE T& member(int lane, int index) {
    return reinterpret_cast<T*>(v + lane / kLanes<T>)[index * kLanes<T> + lane % kLanes<T>];
  }

  OC_INLINE Walk<T> get(int lane) {
    Walk<T> walk;
    OC_UNROLL
    for (int i = 0; i < kMembers; ++i) reinterpret_cast<T*>(&walk)[i] = member(lane, i);
    return walk;
  }

  OC_INLINE void set(int lane, const Walk<T>& walk) {
    OC_UNROLL
    for (int i = 0; i < kMembers; ++i) member(lane, i) = reinterpret_cast<const T*>(&walk)[i];
  }

  Walk<Vec<T>> v[kBatchVectors];
};

template <class T, class Activation>
class Worker : public Network<T, Activation> {
  using B = Batch<T>;

 public:
  Worker(Arena& arena, const MonotonicArgs& args)
      : Network<T, Activation>(arena, args), args_(args) {}

  void run(int64_t first, int64_t end) {
    next_ = first * kPoints<T>, end_ = lesser(end * kPoints<T>, args_.count);
    this->reset();
    if (!args_.grad.data) return forward();
    if (args_.goes_inward()) return backward();
    for (; next_ < end_; ++next_) start_backward(next_);
  }

 private:
  static constexpr int64_t kIdle = -1;

  // Gives a lane the next element, if one is left.
  bool take(int lane) {
    busy_ += (next_ < end_) - (elements_[lane] != kIdle);
    elements_[lane] = next_ < end_ ? next_++ : kIdle;
    if (elements_[lane] == kIdle) return false;
    this->read_shift(lane, args_.row(elements_[lane]));
    return true;
  }

  // Calls start(lane) for each lane. Then, while any is busy, calls step(), which gives a mask for
  // each vector of the lanes that have arrived, and finish(lane) and start(lane) for each of those.
  template <class Start, class Step, class Finish>
  OC_INLINE void walk_all(Start start, Step step, Finish finish) {
    busy_ = 0;
    for (int lane = 0; lane < kPoints<T>; ++lane) elements_[lane] = kIdle, start(lane);
    while (busy_) {
      Batch<Bits<T>> arrived = step();
      // Listing the arrivals first spares a branch that cannot be predicted.
      int arrivals[kPoints<T>], count = 0;
      for (int lane = 0; lane < kPoints<T>; ++lane) {
        arrivals[count] = lane;
        count += arrived[lane] & (elements_[lane] != kIdle);
      }
      for (int i = 0; i < count; ++i) finish(arrivals[i]);
      for (int i = 0; i < count; ++i) start(arrivals[i]);
    }
  }

  void forward() {
    Walks<ForwardWalk, T> walks;
    const auto start = [&](int lane) {
      walks.set(lane, take(lane) ? ForwardWalk<T>(args_, elements_[lane]) : ForwardWalk<T>{});
    };
    const auto step = [&] {
      B middles, ends;
      each([&](int v) { middles.v[v] = walks.v[v].middle(), ends.v[v] = walks.v[v].end(); });
      const B at_middles = this->evaluate(middles).value, at_ends = this->evaluate(ends).value;
      Batch<Bits<T>> arrived;
      each([&](int v) { arrived.v[v] = walks.v[v].step(args_, at_middles.v[v], at_ends.v[v]); });
      return arrived;
    };
    walk_all(start, step, [&](int lane) { walks.get(lane).write(args_, elements_[lane]); });
  }

  BackwardWalk<T> start_backward(int64_t element) const {
    return {args_, element, args_.row(element), true};
  }

  void backward() {
    Walks<BackwardWalk, T> walks;
    const auto start = [&](int lane) {
      walks.set(lane, take(lane) ? start_backward(elements_[lane]) : BackwardWalk<T>{});
    };
    int steps = 0;
    const auto step = [&] {
      B middles, ends, for_middles, for_ends;
      Batch<Bits<T>> arrived;
      each([&](int v) {
        auto& walk = walks.v[v];
        middles.v[v] = walk.middle(), for_middles.v[v] = walk.for_middle();
        ends.v[v] = walk.end(), for_ends.v[v] = walk.for_end();
        arrived.v[v] = walk.step();
      });
      this->backpropagate(middles, for_middles);
      this->backpropagate(ends, for_ends);
      if (++steps % kStepsASum == 0) this->widen_sums();
      return arrived;
    };
    walk_all(start, step, [&](int lane) { this->write_grad_shift(lane, elements_[lane]); });
    this->widen_sums();
  }

  const MonotonicArgs& args_;
  int64_t next_ = 0, end_ = 0;
  int64_t elements_[kPoints<T>];
  int busy_ = 0;
};

size_t run(const MonotonicArgs& args, const Launch& launch) {
  if (should_sweep(args, args.usual_nodes())) return run_sweep(args, launch);
  // An element at 1 takes two nodes for each of `density` panels.
  return run_network<Worker>(args, launch, 2 * args.grid.density);
}

size_t run_monotonic(const MonotonicArgs& args, const Launch& launch) {
  return with_flat_parameters(args, launch, run);
}

}  // namespace

OC_KERNEL(monotonic, MonotonicArgs, run_monotonic);
OC_QUESTION(crossing_size, MonotonicArgs, crossing_size);

}  // namespace oc::OC_TARGET
