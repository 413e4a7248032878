// Evaluates the integrand at a batch of points, one in each lane, and takes the gradient back
// through it. Activations never leave the first-level cache.
#pragma once

#include "core/integrand.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {

template <class T>
constexpr int kPoints = kBatchVectors * kLanes<T>;

// Calls f(v) for each vector of a batch.
template <class F>
OC_INLINE void each(F f) {
  OC_UNROLL
  for (int v = 0; v < kBatchVectors; ++v) f(v);
}

template <class T, class Activation>
class Network {
  using V = Vec<T>;
  using B = Batch<T>;

 public:
  Network(Arena& arena, const NetworkArgs& args)
      : args_(args),
        at_(args),
        parameters_(args.parameters.as<T>()),
        middle_{parameters_ + at_.middle_weight, at_.second, at_.first, at_.first, 1},
        third_{parameters_ + at_.third_weight, at_.third, at_.second, at_.second, 1},
        bias_(arena.take<B>(at_.first)),
        first_(arena.take<B>(at_.first)),
        second_(at_.second ? arena.take<B>(at_.second) : first_),
        last_(at_.third ? arena.take<B>(at_.third) : second_) {
    if (!args.grad.data) return;
    grad_bias_ = arena.take<B>(at_.first);
    lane_sums_ = arena.take<V>(at_.count);
    sums_ = arena.take<double>(at_.count);
  }

  // Gives every point the first layer's own bias, and clears the gradients.
  void reset() const {
    for (int i = 0; i < at_.first; ++i) {
      each([&](int v) { bias_[i].v[v] = splat<V>(parameters_[at_.first_bias + i]); });
    }
    if (!sums_) return;
    memset(grad_bias_, 0, at_.first * sizeof(B));
    memset(lane_sums_, 0, at_.count * sizeof(V));
    memset(sums_, 0, at_.count * sizeof(double));
  }

  void read_shift(int point, int64_t row) const {
    if (!args_.shift.data) return;
    const int width = at_.first;
    const T *const shift = args_.shift.as<T>() + row * width, *own = parameters_ + at_.first_bias;
    B* const bias = bias_;
    for (int i = 0; i < width; ++i) bias[i][point] = own[i] + shift[i];
  }

  // Writes what has come back to this point's shift since the last such call.
  void write_grad_shift(int point, int64_t row) const {
    if (!args_.grad_shift.data) return;
    const int width = at_.first;
    T* const grad_shift = args_.grad_shift.as<T>() + row * width;
    B* const grad_bias = grad_bias_;
    for (int i = 0; i < width; ++i) grad_shift[i] = std::exchange(grad_bias[i][point], 0);
  }

  // Fills the hidden layers, and gives the integrand with its derivative in the last layer's
  // output.
  Activated<B> evaluate(const B& t) const {
    const Layers at = at_;
    const T* const p = parameters_;
    B *const first = first_, *const last = last_, *const bias = bias_;
    const B points = t;
    for (int i = 0; i < at.first; ++i) {
      const T w = p[i];
      each([&](int v) { first[i].v[v] = Activation::value(bias[i].v[v] + points.v[v] * w); });
    }
    fill_layer(second_, middle_, p + at.middle_bias, first);
    if (at.third) fill_layer(last, third_, p + at.third_bias, second_);
    B z;
    each([&](int v) { z.v[v] = splat<V>(p[at.last_bias]); });
    for (int j = 0; j < at.last; ++j) {
      each([&](int v) { z.v[v] += last[j].v[v] * p[at.last_weight + j]; });
    }
    Activated<B> g;
    each([&](int v) __attribute__((always_inline)) {
      const Activated<V> one = positive(z.v[v]);
      g.value.v[v] = one.value, g.derivative.v[v] = one.derivative;
    });
    return g;
  }

  // Evaluates the integrand, and adds to the gradients what `for_value` gives them.
  B backpropagate(const B& t, const B& for_value) const {
    const Activated<B> g = evaluate(t);
    const Layers at = at_;
    const T* const p = parameters_;
    B *const first = first_, *const last = last_, *const grad_bias = grad_bias_;
    V* const sums = lane_sums_;
    const B points = t;
    const auto enter_first = [&](int i, const B& into) __attribute__((always_inline)) {
      V for_weight = sums[i], for_bias = sums[at.first_bias + i];
      each([&](int v) {
        const V before = Activation::backward(first[i].v[v], into.v[v]);
        grad_bias[i].v[v] += before;
        for_bias += before;
        for_weight += before * points.v[v];
      });
      sums[i] = for_weight, sums[at.first_bias + i] = for_bias;
    };

    B grad;
    each([&](int v) { sums[at.last_bias] += grad.v[v] = for_value.v[v] * g.derivative.v[v]; });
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
      // A later layer's values are replaced by the gradient before its activation.
      each([&](int v) { for_bias += last[j].v[v] = Activation::backward(value.v[v], into.v[v]); });
      sums[(at.third ? at.third_bias : at.middle_bias) + j] += for_bias;
    }
    if (!at.second) return g.value;
    if (at.third) propagate_third();
    if (args_.grad_parameters.data) {
      add_outer_product(second_, at.second, first, at.first, sums + at.middle_weight);
    }
    multiply(middle_.transposed(), second_, enter_first);
    return g.value;
  }

  // Moves the lanes' sums to float64. Call it every few dozen evaluations, and at the end.
  void widen_sums() const {
    if (!args_.grad_parameters.data) return;
    for (int i = 0; i < at_.count; ++i) {
      sums_[i] += reduce(std::exchange(lane_sums_[i], V{}), Plus{})[0];
    }
  }

  void add_sums(const Network& other) const {
    for (int i = 0; i < at_.count; ++i) sums_[i] += other.sums_[i];
  }

  void write_sums() const {
    for (int i = 0; i < at_.count; ++i) args_.grad_parameters.as<T>()[i] = sums_[i];
  }

 private:
  static OC_INLINE void fill_layer(B* layer, Matrix<T> weight, const T* bias, const B* before) {
    multiply(weight, before, [&](int j, const B& sum) OC_INLINED {
      const T b = bias[j];
      each([&](int v) { layer[j].v[v] = Activation::value(sum.v[v] + b); });
    });
  }

  // Turns the gradient before the third layer's activation into that before the second's.
  OC_OUTLINE void propagate_third() const {
    B* const second = second_;
    V* const for_bias = lane_sums_ + at_.middle_bias;
    if (args_.grad_parameters.data) {
      add_outer_product(last_, at_.third, second, at_.second, lane_sums_ + at_.third_weight);
    }
    multiply(third_.transposed(), last_, [&](int j, const B& into) OC_INLINED {
      V sum = for_bias[j];
      each([&](int v) { sum += second[j].v[v] = Activation::backward(second[j].v[v], into.v[v]); });
      for_bias[j] = sum;
    });
  }

  const NetworkArgs& args_;
  Layers at_;
  const T* parameters_;
  Matrix<T> middle_, third_;
  B *bias_, *first_, *second_, *last_, *grad_bias_ = nullptr;
  V* lane_sums_ = nullptr;  // the parameters' gradient since widen_sums
  double* sums_ = nullptr;  // and before
};

// Runs a Worker<T, Activation>, whose tasks are batches, on elements of about `nodes` nodes each.
template <template <class, class> class Worker, class Args>
size_t run_network(const Args& args, const Launch& launch, int nodes) {
  // Sorting one element takes about as long as this many of the network's multiplications.
  constexpr int kProductsAnElement = 64;
  const int64_t work = args.count * nodes * Layers(args).count / kProductsAnElement;
  return with_network_types(args, [&](auto number, auto activation) {
    using T = decltype(number);
    const Workers<Worker<T, decltype(activation)>, Args> workers(
        args, launch, ceil_div<int64_t>(args.count, kPoints<T>), work);
    if (!workers.lacks_scratch()) workers.run_and_sum(args.grad_parameters.data);
    return workers.scratch_bytes();
  });
}

}  // namespace oc::OC_TARGET
