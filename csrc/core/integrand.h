// The positive network that the integration kernels evaluate, with one or two hidden layers, or on
// the CPU three.
#pragma once

#include "core/activation.h"

namespace oc {

// The most tensors in a network: a weight and a bias for three hidden layers and the last.
constexpr int kNetworkTensors = 8;

// What every kernel of the network takes, for `count` elements. A kernel runs backward if `grad` is
// there. `shift`, if there, holds rows of additions to the first layer's bias.
struct NetworkArgs {
  int64_t count;
  int hidden[3];  // widths, and 0 after the last
  bool tanh;
  bool in_double;  // only in a question, which has no layers to tell by
  // Each weight and then its bias, as PyTorch holds them. A gradient that is not wanted is absent.
  // The first weight has this many columns more, for a context. Kernels see those through `shift`,
  // and leave their gradient alone.
  int context_features;
  Array layers[kNetworkTensors], grad_layers[kNetworkTensors];
  Array shift, grad, grad_shift;
  bool sums_parameters;  // whether any of `grad_layers` is there
  // The CPU's copies of the layers and of their gradient, in one vector each. See `Layers`.
  Array parameters, grad_parameters;

  OC_INLINE int first_width() const { return hidden[0]; }
  OC_INLINE int second_width() const { return hidden[1]; }
  OC_INLINE int third_width() const { return hidden[2]; }
  OC_INLINE int widest() const { return greater(hidden[0], greater(hidden[1], hidden[2])); }
  OC_INLINE bool is_double() const { return layers[0].dtype == DType::kFloat64; }

  // Whether the backward pass has to go through the network.
  OC_INLINE bool goes_inward() const { return sums_parameters || grad_shift.data; }
};

#define OC_NETWORK_FIELDS(...)                                                     \
  OC_FIELDS(count, hidden, tanh, in_double, context_features, layers, grad_layers, \
            sums_parameters, shift, grad, grad_shift, __VA_ARGS__)

// Integrates the network between pairs of limits, each with its own row of `shift`. `rule` holds a
// node in [0, 1] and its weight for each of `nodes` nodes, from the lower limit to the upper one.
struct IntegralArgs : NetworkArgs {
  int nodes;
  Array rule, upper, lower, out, grad_upper, grad_lower;
  OC_NETWORK_FIELDS(nodes, rule, upper, lower, out, grad_upper, grad_lower)
};

// Where each layer starts in the flat vector of parameters: a weight, then a bias, layer by layer.
// The middle weight has a row for each unit of the second layer, and the third weight likewise.
struct Layers {
  OC_INLINE explicit Layers(const NetworkArgs& args)
      : Layers(args.first_width(), args.second_width(), args.third_width()) {}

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

// The last layer's weight, or with `part` 1 its bias. A GPU cannot index its arguments by a
// variable.
template <class T>
OC_INLINE T* last_layer(const NetworkArgs& args, const Array (&tensors)[kNetworkTensors],
                        int part) {
  T* const after_second =
      args.third_width() ? tensors[6 + part].as<T>() : tensors[4 + part].as<T>();
  return args.second_width() ? after_second : tensors[2 + part].as<T>();
}

// Calls f(start, end, data, pitch) for each of the layers' tensors, or of their gradients: its
// range in the flat vector, which is empty for a layer that is not there, and where those numbers
// lie.
template <class T, class F>
OC_INLINE void for_each_tensor(const NetworkArgs& args, const Array (&tensors)[kNetworkTensors],
                               F f) {
  const Layers at(args);
  f(0, at.first_bias, tensors[0].as<T>(), 1 + args.context_features);
  f(at.first_bias, at.middle_weight, tensors[1].as<T>(), 1);
  f(at.middle_weight, at.middle_bias, tensors[2].as<T>(), 1);
  f(at.middle_bias, at.third_weight, tensors[3].as<T>(), 1);
  f(at.third_weight, at.third_bias, tensors[4].as<T>(), 1);
  f(at.third_bias, at.last_weight, tensors[5].as<T>(), 1);
  f(at.last_weight, at.last_bias, last_layer<T>(args, tensors, 0), 1);
  f(at.last_bias, at.count, last_layer<T>(args, tensors, 1), 1);
}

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
  return args.is_double() ? with(0.0) : with(0.0f);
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
