// Sweeps one element at a time (see core/sweep.h). A lane holds a unit of the second layer, and a
// strip of a few vectors of them goes through a whole run in registers. A third layer is
// multiplied, for all of a run's nodes at once.
#include "cpu/sweep.h"

#include "core/swept_rules.h"
#include "cpu/dense.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {
namespace {

constexpr int kStripVectors = 4;
// The rows of a product that fit in the registers beside each other. It divides every count of
// lanes.
constexpr int kStripRows = kVectorBytes == 64 ? 4 : 2;
// The elements of a task. After each task the gradients move to float64.
constexpr int kTaskElements = 64;
// Sorting one element takes about as long as a sweep spends on this many parameters.
constexpr int kParametersAnElement = 32;

// Lane k of the result is the sum of the lanes of rows[k].
template <int kRows, class V>
OC_INLINE V add_across(const V* rows) {
  if constexpr (kRows == 1) {
    return *rows;
  } else {
    const V low = add_across<kRows / 2>(rows), high = add_across<kRows / 2>(rows + kRows / 2);
    return shuffle<Unzip<0>>(low, high) + shuffle<Unzip<1>>(low, high);
  }
}

// Calls f(the strip's count of vectors as a type, its first vector).
template <int kSize = kStripVectors, class F>
OC_INLINE void each_strip(int vectors, F f, int strip = 0) {
  for (; strip + kSize <= vectors; strip += kSize) f(std::integral_constant<int, kSize>{}, strip);
  if constexpr (kSize > 1) each_strip<kSize - 1>(vectors, f, strip);
}

// Adds left * right to `sums`. Both of those have rows of `vectors`. It rounds the count of rows up
// to a multiple of kStripRows.
template <class T>
OC_OUTLINE void add_product(Matrix<T> left, const Vec<T>* right, int vectors, Vec<T>* sums) {
  each_strip(vectors, [&](auto size, int strip) OC_INLINED {
    constexpr int kSize = size();
    for (int row = 0; row < left.rows; row += kStripRows) {
      Vec<T> held[kStripRows][kSize] = {};
      const T* from = left.data + row * left.row_stride;
      for (int column = 0; column < left.columns; ++column, from += left.column_stride) {
        OC_EACH(r, kStripRows) {
          OC_EACH(v, kSize)
          held[r][v] += right[column * vectors + strip + v] * from[r * left.row_stride];
        }
      }
      OC_EACH(r, kStripRows) OC_EACH(v, kSize) sums[(row + r) * vectors + strip + v] += held[r][v];
    }
  });
}

// A set of the first layer's units.
class Units {
 public:
  // Adds unit `first + lane` for each lane in which a comparison holds.
  template <class Mask>
  OC_INLINE void add(int first, Mask mask) {
    const uint64_t bits = reduce(mask & (1 << iota<Mask>()), Plus{})[0];
    words_[first / kWordBits] |= bits << first % kWordBits;
  }

  template <class F>
  OC_INLINE void each(F f) const {
    OC_NO_UNROLL
    for (int word = 0; word < kWords; ++word) {
      for (uint64_t rest = words_[word]; rest; rest &= rest - 1) {
        f(word * kWordBits + __builtin_ctzll(rest));
      }
    }
  }

 private:
  static constexpr int kWordBits = 64, kWords = kMaxSweptWidth / kWordBits;
  uint64_t words_[kWords] = {};
};

template <class T>
class Sweep {
  using V = Vec<T>;
  static constexpr int kWide = kLanes<T>;

  // Forward, the second layer's input is `plain + timed * t`. Backward, these are the sum of its
  // gradient over some nodes, and that of the gradient times t.
  struct Pair {
    V plain, timed;
  };

 public:
  using Number = T;

  Sweep(Arena& arena, const NetworkArgs& args)
      : t(arena.take<T>(kRunNodes)),
        values(arena.take<T>(kRunNodes)),
        for_values(arena.take<T>(kRunNodes)),
        args_(args),
        at_(args),
        units_(ceil_div(at_.first, kWide) * kWide),
        vectors_(ceil_div(at_.second, kWide)),
        third_vectors_(ceil_div(at_.third, kWide)),
        middle_bias_(at_.first * vectors_),
        third_weight_(middle_bias_ + vectors_),
        third_bias_(third_weight_ + vectors_ * kWide * third_vectors_),
        last_weight_(third_bias_ + third_vectors_),
        last_bias_(last_weight_ + ceil_div(at_.last, kWide)),
        first_bias_(last_bias_ + 1),
        first_weight_(first_bias_ + units_ / kWide),
        sum_count_(first_weight_ + at_.first),
        weight_(arena.take<T>(units_)),
        own_bias_(arena.take<T>(units_)),
        bias_(arena.take<T>(units_)),
        later_(arena.take<V>(last_bias_)),
        outputs_(arena.take<V>(kRunNodes)),
        second_(arena.take<V>(at_.third ? kRunNodes * vectors_ : 0)),
        third_(arena.take<V>(kRunNodes * third_vectors_)),
        switches_(arena.take<Switch<T>>(units_ + 1)) {
    if (!args.grad.data) return;
    stretches_ = arena.take<Pair>((at_.first + 1) * vectors_);
    incoming_ = arena.take<V>(at_.third * vectors_);
    grad_bias_ = arena.take<V>(units_);
    recent_ = arena.take<V>(sum_count_);
    sums_ = arena.take<double>(sum_count_ * kWide);
  }

  // Lays the parameters out in padded vectors, and clears the gradients.
  void reset() const {
    const T* const p = args_.parameters.as<T>();
    for (int j = 0; j < units_; ++j) {
      weight_[j] = j < at_.first ? p[j] : 0;
      bias_[j] = own_bias_[j] = j < at_.first ? p[at_.first_bias + j] : 0;
    }
    memset(later_, 0, last_bias_ * sizeof(V));
    each_later([&](int index, int place) { reinterpret_cast<T*>(later_)[place] = p[index]; });
    if (at_.third) memset(second_, 0, kRunNodes * vectors_ * sizeof(V));
    memset(third_, 0, kRunNodes * third_vectors_ * sizeof(V));
    memset(outputs_, 0, kRunNodes * sizeof(V));
    memset(for_values, 0, kRunNodes * sizeof(T));
    if (!sums_) return;
    for (int o = 0; o < at_.third; ++o) {
      for (int i = 0; i < at_.second; i += kWide) {
        const T* const row = p + at_.third_weight + o * at_.second;
        incoming_[o * vectors_ + i / kWide] = load_some<T>(row + i, at_.second - i);
      }
    }
    memset(grad_bias_, 0, units_ * sizeof(V));
    memset(recent_, 0, sum_count_ * sizeof(V));
    memset(sums_, 0, sum_count_ * kWide * sizeof(double));
  }

  static bool leads() { return true; }

  template <class F>
  static OC_INLINE void each(int count, F f) {
#pragma omp simd
    for (int k = 0; k < count; ++k) f(k);
  }

  template <class F>
  static OC_INLINE T sum(int count, F f) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int k = 0; k < count; ++k) total += f(k);
    return total;
  }

  void read_shift(int64_t row) const {
    if (!args_.shift.data) return;
    const int width = at_.first;
    const T *const shift = args_.shift.as<T>() + row * width, *const own = own_bias_;
    T* const bias = bias_;
    each(width, [&](int j) { bias[j] = own[j] + shift[j]; });
  }

  OC_OUTLINE void evaluate(int count) {
    find_switches(count);
    each_strip(vectors_, [&](auto size, int strip) {
      at_.third ? forward<size(), true>(strip) : forward<size(), false>(strip);
    });
    if (at_.third) evaluate_third(count);
    const T last_bias = args_.parameters.as<T>()[at_.last_bias];
    for (int k = 0; k < count; k += kWide) {
      const Activated<V> g = positive(add_across<kWide>(outputs_ + k) + last_bias);
      store(values + k, g.value);
      if (!sums_) continue;
      // From here on `for_values` holds the gradient for the last layer's output.
      const V for_output = load<V>(for_values + k) * g.derivative;
      store(for_values + k, iota<Bits<V>>() + k < count ? for_output : V{});
    }
  }

  void backpropagate(int count) {
    evaluate(count);
    for (int k = 0; k < count; k += kWide) recent_[last_bias_] += load<V>(for_values + k);
    if (at_.third) propagate_third(count);
    each_strip(vectors_, [&](auto size, int strip) { backward<size()>(strip); });
  }

  // Ends an element's backward pass. The first bias's gradient is also that of its shift.
  void write_grad_shift(int64_t row) const {
    const int width = at_.first;
    for (int j = 0; j < width; j += kWide) {
      const V grad = add_across<kWide>(grad_bias_ + j);
      OC_EACH(lane, kWide) grad_bias_[j + lane] = rounded(V{});
      recent_[first_bias_ + j / kWide] += grad;
      if (args_.grad_shift.data) {
        store_some(args_.grad_shift.as<T>() + row * width + j, width - j, grad);
      }
    }
  }

  void widen_sums() const {
    T* const recent = reinterpret_cast<T*>(recent_);
    double* const sums = sums_;
    each(sum_count_ * kWide, [&](int i) { sums[i] += recent[i], recent[i] = 0; });
  }

  void add_sums(const Sweep& other) const {
    for (int i = 0; i < sum_count_ * kWide; ++i) sums_[i] += other.sums_[i];
  }

  void write_sums() const {
    T* const grad = args_.grad_parameters.as<T>();
    const auto total = [&](int vector) {
      double sum = 0;
      for (int lane = 0; lane < kWide; ++lane) sum += sums_[vector * kWide + lane];
      return sum;
    };
    for (int j = 0; j < at_.first; ++j) {
      grad[j] = total(first_weight_ + j), grad[at_.first_bias + j] = sums_[first_bias_ * kWide + j];
    }
    each_later([&](int index, int place) { grad[index] = sums_[place]; });
    grad[at_.last_bias] = total(last_bias_);
  }

  T *const t, *const values, *const for_values;

 private:
  // Calls f(its index in the parameters, its lane in `later_`) for each number that lies there.
  template <class F>
  OC_INLINE void each_later(F f) const {
    const auto layer = [&](int index, int place, int inputs, int width, int bias) {
      const int pitch = ceil_div(width, kWide) * kWide;
      for (int i = 0; i < width; ++i) {
        for (int j = 0; j < inputs; ++j) f(index + i * inputs + j, place * kWide + j * pitch + i);
        f(index + width * inputs + i, bias * kWide + i);
      }
    };
    layer(at_.middle_weight, 0, at_.first, at_.second, middle_bias_);
    layer(at_.third_weight, third_weight_, at_.second, at_.third, third_bias_);
    for (int i = 0; i < at_.last; ++i) f(at_.last_weight + i, last_weight_ * kWide + i);
  }

  // Lists the switches in their order, and closes the list with one that is at the run's end.
  OC_INLINE void find_switches(int count) {
    Units starts_on, stays_on, switching;
    for (int j = 0; j < units_; j += kWide) {
      const V weight = load<V>(weight_ + j), bias = load<V>(bias_ + j);
      const auto exists = iota<Bits<V>>() + j < at_.first;
      const auto starts = is_on(weight, bias, t[0]) & exists;
      const auto ends = is_on(weight, bias, t[count - 1]) & exists;
      starts_on.add(j, starts), switching.add(j, starts ^ ends);
      if (sums_) stays_on.add(j, starts & ends);
    }
    starts_on_ = starts_on, stays_on_ = stays_on;

    // From here on a lane holds a unit that switches.
    alignas(V) T weights[kMaxSweptWidth + kWide], biases[kMaxSweptWidth + kWide];
    Bits<T> keys[kMaxSweptWidth + kWide], places[kMaxSweptWidth];
    int known = 0;
    switching.each([&](int j) OC_INLINED {
      weights[known] = weight_[j], biases[known] = bias_[j], keys[known++] = j;
    });
    store(weights + known, V{}), store(biases + known, V{}), store(keys + known, Bits<V>{});
    for (int s = 0; s < known; s += kWide) {
      const V weight = load<V>(weights + s), bias = load<V>(biases + s);
      Bits<V> nodes_on{};
      OC_UNROLL_BY_FOUR
      for (int k = 0; k < count; ++k)
        nodes_on = is_on(weight, bias, t[k]) ? nodes_on + 1 : nodes_on;
      const Bits<V> was_on = is_on(weight, bias, t[0]), node = was_on ? nodes_on : count - nodes_on;
      store(keys + s, switch_key(node, load<Bits<V>>(keys + s), ~was_on & 1));
    }
    for (int s = 0; s < known; s += kWide) {
      const Bits<V> own = load<Bits<V>>(keys + s);
      Bits<V> earlier{};
      for (int other = 0; other < known; ++other) earlier -= keys[other] < own;
      store(places + s, earlier);
    }
    for (int s = 0; s < known; ++s) {
      switches_[places[s]] = Switch<T>::from_key(keys[s], weights[s], biases[s]);
    }
    switches_[known].node = count;
    switch_count_ = known;
  }

  // Adds a strip's part to `outputs_`. For a backward pass it keeps each stretch between switches.
  // With kThird it keeps the second layer's values in place of that part.
  template <int kSize, bool kThird>
  OC_OUTLINE void forward(int strip) const {
    const int vectors = vectors_, switch_count = switch_count_;
    const V* const later = later_ + strip;
    const T *const nodes = t, *const weights = weight_, *const biases = bias_;
    V *const outputs = outputs_, *const second = second_ + strip;
    const Switch<T>* const switches = switches_;
    Pair* const stretches = stretches_;
    V level[kSize], slope[kSize], last[kSize];
    OC_EACH(v, kSize) {
      level[v] = later[middle_bias_ + v], slope[v] = V{};
      if constexpr (!kThird) last[v] = later[last_weight_ + v];
    }
    const auto add = [&](int j, T weight, T bias) OC_INLINED {
      OC_EACH(v, kSize) {
        const V out = later[j * vectors + v];
        level[v] += out * bias, slope[v] += out * weight;
      }
    };
    starts_on_.each([&](int j) OC_INLINED { add(j, weights[j], biases[j]); });
    for (int s = 0, k = 0;; ++s) {
      const Switch<T>& next = switches[s];
      if (stretches) OC_EACH(v, kSize) stretches[s * vectors + strip + v] = {level[v], slope[v]};
      OC_NO_UNROLL
      for (const int end = next.node; k < end; ++k) {
        const auto value = [&, node = nodes[k]](int v)
                               OC_INLINED { return Max{}(V{}, level[v] + slope[v] * node); };
        if constexpr (kThird) {
          OC_EACH(v, kSize) second[k * vectors + v] = value(v);
        } else {
          V sum = strip ? outputs[k] : V{};
          OC_EACH(v, kSize) sum += value(v) * last[v];
          outputs[k] = sum;
        }
      }
      if (s == switch_count) return;
      add(next.unit, next.weight, next.bias);
    }
  }

  // A layer's values, with a row for each node.
  Matrix<T> by_node(const V* layer, int count, int width) const {
    return {reinterpret_cast<const T*>(layer), count, width, ceil_div(width, kWide) * kWide, 1};
  }

  OC_OUTLINE void evaluate_third(int count) const {
    const int vectors = third_vectors_;
    const V *const bias = later_ + third_bias_, *const last = later_ + last_weight_;
    V* const third = third_;
    for (int k = 0; k < count; ++k) {
      for (int v = 0; v < vectors; ++v) third[k * vectors + v] = rounded(bias[v]);
    }
    add_product(by_node(second_, count, at_.second), later_ + third_weight_, vectors, third);
    for (int k = 0; k < count; ++k) {
      V sum{};
      for (int v = 0; v < vectors; ++v) sum += Max{}(V{}, third[k * vectors + v]) * last[v];
      outputs_[k] = sum;
    }
  }

  // Replaces the third layer's inputs, and the second layer's values, by their gradients.
  OC_OUTLINE void propagate_third(int count) const {
    const int vectors = third_vectors_;
    for (int v = 0; v < vectors; ++v) {
      const V last = later_[last_weight_ + v];
      V for_last{}, for_bias{}, *input = third_ + v;
      for (int k = 0; k < count; ++k, input += vectors) {
        for_last += Max{}(V{}, *input) * for_values[k];
        for_bias += * input = Relu::backward(*input, last * for_values[k]);
      }
      recent_[last_weight_ + v] += for_last, recent_[third_bias_ + v] += for_bias;
    }
    if (args_.grad_parameters.data) {
      add_product(by_node(second_, count, at_.second).transposed(), third_, vectors,
                  recent_ + third_weight_);
    }
    memset(second_, 0, count * vectors_ * sizeof(V));
    add_product(by_node(third_, count, at_.third), incoming_, vectors_, second_);
  }

  // Replaces each stretch's line by its two sums, of the gradients that propagate_third has left.
  template <int kSize>
  OC_INLINE void sum_given_stretches(int strip) const {
    Pair* line = stretches_ + strip;
    for (int s = 0, k = 0; s <= switch_count_; ++s, line += vectors_) {
      V plain[kSize] = {}, timed[kSize] = {};
      for (; k < switches_[s].node; ++k) {
        OC_EACH(v, kSize) {
          const V pull = Relu::backward(line[v].plain + line[v].timed * t[k],
                                        second_[k * vectors_ + strip + v]);
          plain[v] += pull, timed[v] += pull * t[k];
        }
      }
      OC_EACH(v, kSize) line[v] = {plain[v], timed[v]};
    }
  }

  // The same with no third layer, where a unit's gradient is the output's times its last weight.
  template <int kSize>
  OC_INLINE void sum_stretches(int strip) const {
    const V* const last = later_ + last_weight_ + strip;
    const T *const nodes = t, *const pulls = for_values;
    const int vectors = vectors_, switch_count = switch_count_;
    const Switch<T>* const switches = switches_;
    V for_last[kSize] = {};
    Pair* line = stretches_ + strip;
    for (int s = 0, k = 0; s <= switch_count; ++s, line += vectors) {
      V plain[kSize] = {}, timed[kSize] = {};
      OC_NO_UNROLL
      for (const int end = switches[s].node; k < end; ++k) {
        const V node = splat<V>(nodes[k]), pull = splat<V>(pulls[k]), by_t = rounded(pull * node);
        OC_EACH(v, kSize) {
          const auto on = line[v].plain + line[v].timed * node > 0;
          plain[v] = on ? plain[v] + pull : plain[v], timed[v] = on ? timed[v] + by_t : timed[v];
        }
      }
      OC_EACH(v, kSize) {
        for_last[v] += line[v].plain * plain[v] + line[v].timed * timed[v];
        line[v] = {plain[v] * last[v], timed[v] * last[v]};
      }
    }
    OC_EACH(v, kSize) recent_[last_weight_ + strip + v] += for_last[v];
  }

  template <int kSize>
  OC_OUTLINE void backward(int strip) const {
    at_.third ? sum_given_stretches<kSize>(strip) : sum_stretches<kSize>(strip);
    const int vectors = vectors_, switch_count = switch_count_;
    const T *const weights = weight_, *const biases = bias_;
    const V* const later = later_ + strip;
    V *const recent = recent_ + strip, *const grad_weight = recent_ + first_weight_;
    V* const grad_bias = grad_bias_;
    const Switch<T>* const switches = switches_;
    const Pair* const stretches = stretches_ + strip;
    V plain[kSize] = {}, timed[kSize] = {};
    const auto pass = [&](int s) OC_INLINED {
      const Pair* const sums = stretches + s * vectors;
      OC_EACH(v, kSize) plain[v] += sums[v].plain, timed[v] += sums[v].timed;
    };
    const auto give = [&](int j) OC_INLINED {
      const T weight = weights[j], bias = biases[j];
      V for_bias = grad_bias[j], for_weight{};
      OC_EACH(v, kSize) {
        const V out = later[j * vectors + v];
        for_bias += out * plain[v], for_weight += out * timed[v];
        recent[j * vectors + v] = recent[j * vectors + v] + plain[v] * bias + timed[v] * weight;
      }
      grad_bias[j] = for_bias, grad_weight[j] += for_weight;
    };
    for (int s = switch_count; s > 0; --s) {
      pass(s);
      if (switches[s - 1].goes_on) give(switches[s - 1].unit);
    }
    OC_EACH(v, kSize) plain[v] = timed[v] = V{};
    for (int s = 0; s < switch_count; ++s) {
      pass(s);
      if (!switches[s].goes_on) give(switches[s].unit);
    }
    pass(switch_count);
    stays_on_.each(give);
    OC_EACH(v, kSize) recent[middle_bias_ + v] += plain[v];
  }

  const NetworkArgs& args_;
  const Layers at_;
  const int units_, vectors_,
      third_vectors_;  // the first layer with its padding, and the others in vectors
  // Where these start in `later_` and the sums, in vectors. A layer's weight has a row for each of
  // its inputs, and the middle one comes first. The rest are only in the sums, where the last bias
  // and each first weight take a vector to add across.
  const int middle_bias_, third_weight_, third_bias_, last_weight_;
  const int last_bias_, first_bias_, first_weight_, sum_count_;
  T *const weight_, *const own_bias_, *const bias_;  // of the first layer
  V *const later_, *const outputs_;
  V *const second_, *const third_;  // with a third layer, both layers at each node
  V* incoming_ = nullptr;           // and each third unit's weights
  Switch<T>* const switches_;
  Pair* stretches_ = nullptr;
  V *grad_bias_ = nullptr, *recent_ = nullptr;  // of this element, and since widen_sums
  double* sums_ = nullptr;
  Units starts_on_, stays_on_;
  int switch_count_ = 0;
};

template <class T, class Args>
class Worker : public Sweep<T> {
 public:
  Worker(Arena& arena, const Args& args) : Sweep<T>(arena, args), args_(args) {}

  void run(int64_t first, int64_t end) {
    this->reset();
    for (int64_t task = first; task < end; ++task) {
      const int64_t stop = lesser((task + 1) * kTaskElements, args_.count);
      for (int64_t element = task * kTaskElements; element < stop; ++element) {
        args_.grad.data ? sweep_backward(args_, *this, element)
                        : sweep_forward(args_, *this, element);
      }
      if (args_.grad_parameters.data) this->widen_sums();
    }
  }

 private:
  const Args& args_;
};

template <class Args>
size_t run(const Args& args, const Launch& launch) {
  const auto with = [&](auto number) {
    const Workers<Worker<decltype(number), Args>, Args> workers(
        args, launch, ceil_div<int64_t>(args.count, kTaskElements),
        args.count * (kRunNodes + Layers(args).count / kParametersAnElement));
    if (!workers.lacks_scratch()) workers.run_and_sum(args.grad_parameters.data);
    return workers.scratch_bytes();
  };
  return args.is_double() ? with(0.0) : with(0.0f);
}

}  // namespace

size_t run_sweep(const IntegralArgs& args, const Launch& launch) { return run(args, launch); }
size_t run_sweep(const MonotonicArgs& args, const Launch& launch) { return run(args, launch); }

}  // namespace oc::OC_TARGET
