// A monotonic network. Each lane walks one element's panels, and takes the next element as soon as
// it arrives, so an element far from zero holds up no other.
#include "core/monotonic.h"

#include "core/entry.h"
#include "cpu/integrand.h"

namespace oc::OC_TARGET {
namespace {

// The lanes' float32 sums take this many panels before they move to float64.
constexpr int kStepsASum = 32;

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
    for (; next_ < end_; ++next_) BackwardWalk<T>(args_, next_, true);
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

  void clear() {
    busy_ = 0;
    for (int64_t& element : elements_) element = kIdle;
  }

  void forward() {
    ForwardWalk<T> walks[kPoints<T>];
    B middles{}, ends{};
    const auto start = [&](int lane) {
      if (take(lane)) walks[lane] = ForwardWalk<T>(args_, elements_[lane]);
    };
    clear();
    for (int lane = 0; lane < kPoints<T>; ++lane) start(lane);
    for (B at_middles, at_ends; busy_;) {
      for (int lane = 0; lane < kPoints<T>; ++lane) {
        if (elements_[lane] == kIdle) continue;
        middles[lane] = walks[lane].middle(), ends[lane] = walks[lane].end();
      }
      at_middles = this->evaluate(middles).value, at_ends = this->evaluate(ends).value;
      // Listing the arrivals first spares a branch that cannot be predicted.
      int arrivals[kPoints<T>], count = 0;
      for (int lane = 0; lane < kPoints<T>; ++lane) {
        arrivals[count] = lane;
        count += elements_[lane] != kIdle && walks[lane].step(at_middles[lane], at_ends[lane]);
      }
      for (int i = 0; i < count; ++i) {
        walks[arrivals[i]].write(args_, elements_[arrivals[i]]);
        start(arrivals[i]);
      }
    }
  }

  void backward() {
    BackwardWalk<T> walks[kPoints<T>];
    const auto start = [&](int lane) {
      if (take(lane)) walks[lane] = BackwardWalk<T>(args_, elements_[lane], true);
    };
    clear();
    for (int lane = 0; lane < kPoints<T>; ++lane) start(lane);
    for (int steps = 1; busy_; ++steps) {
      B middles{}, ends{}, for_middles{}, for_ends{};
      int arrivals[kPoints<T>], count = 0;
      for (int lane = 0; lane < kPoints<T>; ++lane) {
        if (elements_[lane] == kIdle) continue;
        BackwardWalk<T>& walk = walks[lane];
        middles[lane] = walk.middle(), ends[lane] = walk.end();
        for_middles[lane] = walk.for_middle(), for_ends[lane] = walk.for_end();
        arrivals[count] = lane;
        count += walk.step();
      }
      this->backpropagate(middles, for_middles);
      this->backpropagate(ends, for_ends);
      for (int i = 0; i < count; ++i) {
        this->write_grad_shift(arrivals[i], elements_[arrivals[i]]);
        start(arrivals[i]);
      }
      if (steps % kStepsASum == 0 || !busy_) this->widen_sums();
    }
  }

  const MonotonicArgs& args_;
  int64_t next_ = 0, end_ = 0;
  int64_t elements_[kPoints<T>];
  int busy_ = 0;
};

size_t run(const MonotonicArgs& args, const Launch& launch) {
  // An element at 1 takes two nodes for each of `density` panels.
  return run_network<Worker>(args, launch, 2 * args.grid.density);
}

}  // namespace

OC_KERNEL(monotonic, MonotonicArgs, run);

}  // namespace oc::OC_TARGET
