// Quadrature of a small network. Each lane holds one integral, and takes its nodes in turn.
#include "cpu/integrate.h"

#include "core/entry.h"
#include "cpu/flat_parameters.h"
#include "cpu/integrand.h"
#include "cpu/sweep.h"

namespace oc::OC_TARGET {
namespace {

// The least that the lanes add up before their sums move to float64.
constexpr int kEvaluationsASum = 16;

template <class T, class Activation>
class Worker : public Network<T, Activation> {
  using B = Batch<T>;

 public:
  Worker(Arena& arena, const IntegralArgs& args)
      : Network<T, Activation>(arena, args), args_(args) {}

  void run(int64_t first, int64_t end) {
    this->reset();
    int evaluations = 0;
    for (int64_t batch = first; batch < end; ++batch) {
      start_ = batch * kPoints<T>;
      count_ = static_cast<int>(lesser<int64_t>(kPoints<T>, args_.count - start_));
      lower_ = read(args_.lower), upper_ = read(args_.upper);
      for (int point = 0; point < count_; ++point) this->read_shift(point, start_ + point);
      args_.grad.data ? backward() : forward();
      evaluations += args_.nodes;
      if (evaluations >= kEvaluationsASum || batch + 1 == end) {
        this->widen_sums();
        evaluations = 0;
      }
    }
  }

 private:
  B read(const Array& array) const {
    B batch{};
    memcpy(&batch, array.as<T>() + start_, count_ * sizeof(T));
    return batch;
  }

  void write(const Array& array, const B& batch) const {
    memcpy(array.as<T>() + start_, &batch, count_ * sizeof(T));
  }

  OC_INLINE B points(int node) const {
    B t;
    each([&](int v) {
      t.v[v] = node_between(lower_.v[v], upper_.v[v], args_.rule.as<T>()[2 * node]);
    });
    return t;
  }

  T weight(int node) const { return args_.rule.as<T>()[2 * node + 1]; }

  void forward() const {
    B total{};
    for (int node = 0; node < args_.nodes; ++node) {
      const B g = this->evaluate(points(node)).value;
      each([&](int v) { total.v[v] += g.v[v] * weight(node); });
    }
    each([&](int v) { total.v[v] *= upper_.v[v] - lower_.v[v]; });
    write(args_.out, total);
  }

  void backward() const {
    const B grad = read(args_.grad);
    const bool inward = args_.goes_inward();
    const int last_node = args_.nodes - 1;
    // Leibniz's rule needs only the two ends.
    for (int node = 0; node <= last_node; node += inward ? 1 : last_node) {
      B for_value;
      each([&](int v) { for_value.v[v] = grad.v[v] * (upper_.v[v] - lower_.v[v]) * weight(node); });
      const B t = points(node);
      B g = inward ? this->backpropagate(t, for_value) : this->evaluate(t).value;
      if (node != 0 && node != last_node) continue;
      each([&](int v) { g.v[v] *= node ? grad.v[v] : -grad.v[v]; });
      write(node ? args_.grad_upper : args_.grad_lower, g);
    }
    for (int point = 0; point < count_; ++point) this->write_grad_shift(point, start_ + point);
  }

  const IntegralArgs& args_;
  int64_t start_ = 0;
  int count_ = 0;
  B lower_{}, upper_{};
};

size_t run(const IntegralArgs& args, const Launch& launch) {
  if (should_sweep(args, args.nodes)) return run_sweep(args, launch);
  return run_network<Worker>(args, launch, args.nodes);
}

}  // namespace

size_t run_integrate(const IntegralArgs& args, const Launch& launch) {
  return with_flat_parameters(args, launch, run);
}

size_t takes_network(const IntegralArgs& args) {
  if (args.tanh) return !args.third_width() && args.widest() <= kMaxTanhWidth;
  return args.widest() <= kMaxSweptWidth;
}

OC_KERNEL(integrate, IntegralArgs, run_integrate);
OC_QUESTION(takes_network, IntegralArgs, takes_network);

}  // namespace oc::OC_TARGET
