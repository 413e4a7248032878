// Quadrature of a small network. Each lane holds one integral, and a batch of them takes the nodes
// in turn, so activations never leave the first-level cache.
#include "core/entry.h"
#include "core/integrand.h"
#include "cpu/dense.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {
namespace {

template <class T>
constexpr int kPoints = kBatchVectors * kLanes<T>;

// Calls f(v) for each vector of a batch.
template <class F>
OC_INLINE void each(F f) {
  OC_UNROLL
  for (int v = 0; v < kBatchVectors; ++v) f(v);
}

template <class T, class Activation>
class Worker {
  using V = Vec<T>;
  using B = Batch<T>;

 public:
  Worker(Arena& arena, const IntegralArgs& args)
      : args_(args),
        at_(args),
        parameters_(args.parameters.as<T>()),
        middle_{parameters_ + at_.middle_weight, at_.second, at_.first, at_.first, 1},
        bias_(arena.take<B>(at_.first)),
        first_(arena.take<B>(at_.first)),
        last_(at_.second ? arena.take<B>(at_.second) : first_) {
    if (!args.grad.data) return;
    grad_bias_ = arena.take<B>(at_.first);
    lane_sums_ = arena.take<V>(at_.count);
    sums_ = arena.take<double>(at_.count);
  }

  void run(int64_t first, int64_t end) {
    if (sums_) memset(sums_, 0, at_.count * sizeof(double));
    for (int64_t batch = first; batch < end; ++batch) {
      start_ = batch * kPoints<T>;
      count_ = static_cast<int>(lesser<int64_t>(kPoints<T>, args_.count - start_));
      lower_ = read(args_.lower), upper_ = read(args_.upper);
      read_bias();
      args_.grad.data ? backward() : forward();
    }
  }

  void add_sums(const Worker& other) {
    for (int i = 0; i < at_.count; ++i) sums_[i] += other.sums_[i];
  }

  void write_sums() const {
    for (int i = 0; i < at_.count; ++i) args_.grad_parameters.as<T>()[i] = sums_[i];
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

  // Calls f(entry of a (count, first width) tensor, the same entry of `units`).
  template <class F>
  void by_unit(const Array& array, B* units, F f) const {
    for (int point = 0; array.data && point < count_; ++point) {
      T* const row = array.as<T>() + (start_ + point) * at_.first;
      for (int i = 0; i < at_.first; ++i) f(row[i], reinterpret_cast<T*>(units + i)[point]);
    }
  }

  void read_bias() {
    for (int i = 0; i < at_.first; ++i) {
      each([&](int v) { bias_[i].v[v] = splat<V>(parameters_[at_.first_bias + i]); });
    }
    by_unit(args_.shift, bias_, [](T shift, T& bias) { bias += shift; });
  }

  OC_INLINE B points(int node) const {
    B t;
    each([&](int v) {
      t.v[v] = node_between(lower_.v[v], upper_.v[v], args_.rule.as<T>()[2 * node]);
    });
    return t;
  }

  // Fills the hidden layers, and returns the input of the positive function.
  OC_INLINE B evaluate(const B& t) const {
    const Layers at = at_;
    const T* const p = parameters_;
    B *const first = first_, *const last = last_, *const bias = bias_;
    for (int i = 0; i < at.first; ++i) {
      const T w = p[i];
      each([&](int v) { first[i].v[v] = Activation::value(bias[i].v[v] + t.v[v] * w); });
    }
    multiply(middle_, first, [&](int j, const B& sum) __attribute__((always_inline)) {
      const T b = p[at.middle_bias + j];
      each([&](int v) { last[j].v[v] = Activation::value(sum.v[v] + b); });
    });
    B z;
    each([&](int v) { z.v[v] = splat<V>(p[at.last_bias]); });
    for (int j = 0; j < at.last; ++j) {
      each([&](int v) { z.v[v] += last[j].v[v] * p[at.last_weight + j]; });
    }
    return z;
  }

  void forward() const {
    B total{};
    for (int node = 0; node < args_.nodes; ++node) {
      const B z = evaluate(points(node));
      each([&](int v) { total.v[v] += positive(z.v[v]).value * args_.rule.as<T>()[2 * node + 1]; });
    }
    each([&](int v) { total.v[v] *= upper_.v[v] - lower_.v[v]; });
    write(args_.out, total);
  }

  // Adds to the parameters' sums what `grad`, the gradient at the network's output, gives them.
  OC_INLINE void propagate(const B& t, const B& grad) const {
    const Layers at = at_;
    const T* const p = parameters_;
    B *const first = first_, *const last = last_, *const grad_bias = grad_bias_;
    V* const sums = lane_sums_;
    const auto enter_first = [&](int i, const B& into) __attribute__((always_inline)) {
      V for_weight = sums[i];
      each([&](int v) {
        const V before = Activation::backward(first[i].v[v], into.v[v]);
        grad_bias[i].v[v] += before;
        for_weight += before * t.v[v];
      });
      sums[i] = for_weight;
    };

    each([&](int v) { sums[at.last_bias] += grad.v[v]; });
    for (int j = 0; j < at.last; ++j) {
      const B value = last[j];
      V for_weight = sums[at.last_weight + j], for_bias{};
      B into;
      each([&](int v) {
        for_weight += grad.v[v] * value.v[v];
        into.v[v] = grad.v[v] * p[at.last_weight + j];
      });
      sums[at.last_weight + j] = for_weight;
      if (!at.second) {
        enter_first(j, into);
        continue;
      }
      // The second layer's values are replaced by the gradient before its activation.
      each([&](int v) { for_bias += last[j].v[v] = Activation::backward(value.v[v], into.v[v]); });
      sums[at.middle_bias + j] += for_bias;
    }
    if (!at.second) return;
    if (args_.grad_parameters.data) {
      add_outer_product(last, at.second, first, at.first, sums + at.middle_weight);
    }
    multiply(middle_.transposed(), last, enter_first);
  }

  void backward() const {
    const B grad = read(args_.grad);
    const bool inward = args_.grad_parameters.data || args_.grad_shift.data;
    const int last_node = args_.nodes - 1;
    memset(grad_bias_, 0, at_.first * sizeof(B));
    memset(lane_sums_, 0, at_.count * sizeof(V));
    // Leibniz's rule needs only the two ends.
    for (int node = 0; node <= last_node; node += inward ? 1 : last_node) {
      const B t = points(node), z = evaluate(t);
      const T weight = args_.rule.as<T>()[2 * node + 1];
      B at_limit, at_output;
      each([&](int v) {
        const Activated<V> g = positive(z.v[v]);
        at_limit.v[v] = (node ? grad.v[v] : -grad.v[v]) * g.value;
        at_output.v[v] = grad.v[v] * (upper_.v[v] - lower_.v[v]) * weight * g.derivative;
      });
      if (node == 0 || node == last_node)
        write(node ? args_.grad_upper : args_.grad_lower, at_limit);
      if (inward) propagate(t, at_output);
    }
    by_unit(args_.grad_shift, grad_bias_, [](T& out, T sum) { out = sum; });
    if (!args_.grad_parameters.data) return;
    for (int i = 0; i < at_.first; ++i) {
      each([&](int v) { lane_sums_[at_.first_bias + i] += grad_bias_[i].v[v]; });
    }
    for (int i = 0; i < at_.count; ++i) sums_[i] += reduce(lane_sums_[i], Plus{})[0];
  }

  const IntegralArgs& args_;
  Layers at_;
  const T* parameters_;
  Matrix<T> middle_;
  B *bias_, *first_, *last_, *grad_bias_ = nullptr;
  V* lane_sums_ = nullptr;  // one batch's gradient for each parameter
  double* sums_ = nullptr;  // this worker's
  int64_t start_ = 0;
  int count_ = 0;
  B lower_{}, upper_{};
};

template <class T, class Activation>
size_t run(const IntegralArgs& args, const Launch& launch) {
  // Sorting one element takes about as long as 64 of the network's multiplications.
  const int64_t work = args.count * args.nodes * Layers(args).count / 64;
  const Crew<Worker<T, Activation>, IntegralArgs> crew(
      args, launch, ceil_div<int64_t>(args.count, kPoints<T>), work);
  if (crew.lacks_scratch()) return crew.scratch_bytes();
  crew.run_and_sum(args.grad_parameters.data);
  return crew.scratch_bytes();
}

template <class T>
size_t choose_activation(const IntegralArgs& args, const Launch& launch) {
  return args.tanh ? run<T, Tanh>(args, launch) : run<T, Relu>(args, launch);
}

}  // namespace

size_t run_integrate(const IntegralArgs& args, const Launch& launch) {
  return args.upper.dtype == DType::kFloat64 ? choose_activation<double>(args, launch)
                                             : choose_activation<float>(args, launch);
}

OC_KERNEL(integrate, IntegralArgs, run_integrate);

}  // namespace oc::OC_TARGET
