// The positive network that the integration kernels evaluate, with one or two hidden layers, or on
// the CPU three.
#pragma once

#include "core/activation.h"

namespace oc {

// What every kernel of the network takes, for `count` elements. A kernel runs backward if `grad` is
// there. `shift`, if there, holds rows of additions to the first layer's bias.
struct NetworkArgs {
  int64_t count;
  int first_width, second_width, third_width;  // 0 for a layer that is not there
  bool tanh;
  Array parameters, shift, grad, grad_parameters, grad_shift;

  // Whether the backward pass has to go through the network.
  OC_INLINE bool goes_inward() const { return grad_parameters.data || grad_shift.data; }
};

// Integrates the network between pairs of limits, each with its own row of `shift`. `rule` holds a
// node in [0, 1] and its weight for each of `nodes` nodes, from the lower limit to the upper one.
struct IntegralArgs : NetworkArgs {
  int nodes;
  Array rule, upper, lower, out, grad_upper, grad_lower;
  OC_FIELDS(count, first_width, second_width, third_width, tanh, parameters, shift, grad,
            grad_parameters, grad_shift, nodes, rule, upper, lower, out, grad_upper, grad_lower)
};

// Where each layer starts in the flat vector of parameters: a weight, then a bias, layer by layer.
// The middle weight has a row for each unit of the second layer, and the third weight likewise.
struct Layers {
  OC_INLINE explicit Layers(const NetworkArgs& args)
      : Layers(args.first_width, args.second_width, args.third_width) {}

  OC_INLINE Layers(int first_width, int second_width, int third_width = 0)
      : first(first_width),
        second(second_width),
        third(third_width),
        last(third    ? third
             : second ? second
                      : first),
        first_bias(first),
        middle_weight(2 * first),
        middle_bias(middle_weight + first * second),
        third_weight(middle_bias + second),
        third_bias(third_weight + second * third),
        last_weight(third_bias + third),
        last_bias(last_weight + last),
        count(last_bias + 1) {}

  int first, second, third, last;  // widths
  int first_bias, middle_weight, middle_bias, third_weight, third_bias;
  int last_weight, last_bias, count;
};

// Each activation gives its derivative from its value, so only values are kept.
struct Relu {
  template <class V>
  static OC_INLINE V value(V z) {
    return greater(V{}, z);
  }

  template <class V>
  static OC_INLINE V backward(V value, V grad) {
    return value > 0 ? grad : V{};
  }
};

struct Tanh {
  template <class V>
  static OC_INLINE V value(V z) {
    using T = Lane<V>;
    const V e = exp_negative(T(-2) * magnitude(z)), size = (T(1) - e) / (T(1) + e);
    return z < 0 ? -size : size;
  }

  template <class V>
  static OC_INLINE V backward(V value, V grad) {
    return grad * (Lane<V>(1) - value * value);
  }
};

// Calls f(a number, an activation), of the types that the network has.
template <class F>
size_t with_network_types(const NetworkArgs& args, F f) {
  const auto with = [&](auto number) { return args.tanh ? f(number, Tanh{}) : f(number, Relu{}); };
  return args.parameters.dtype == DType::kFloat64 ? with(0.0) : with(0.0f);
}

// elu(z) + 1, which written so would round to zero. It is also its own derivative below 1.
template <class V>
OC_INLINE Activated<V> positive(V z) {
  const V below = exp_negative(lesser(V{}, z));
  return {below + greater(z, V{}), below};
}

// Exact at both limits, where Leibniz's rule reads the integrand.
template <class V>
OC_INLINE V node_between(V lower, V upper, Lane<V> node) {
  return lower * (1 - node) + upper * node;
}

}  // namespace oc
