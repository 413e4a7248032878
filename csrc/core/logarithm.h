// Logarithms and a wider exponential, built on core/activation.h.
#pragma once

#include "core/activation.h"

namespace oc {

template <class V>
constexpr Lane<V> kLog2 = 0.6931471805599453;

// A normal, positive float as 2^n (1 + fraction).
template <class V>
class Split {
  using T = Lane<V>;
  using K = Bits<V>;
  static constexpr Lane<K> kFraction = (Lane<K>{1} << kMantissaBits<V>)-1;
  static constexpr T kBias = sizeof(T) == 4 ? 127 : 1023;
  // Its low bits hold a whole number as they are.
  static constexpr T kWhole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;

 public:
  OC_INLINE explicit Split(V v)
      : n(bit_cast<V>((bit_cast<K>(v) >> kMantissaBits<V>) | bit_cast<Lane<K>>(kWhole)) -
          (kWhole + kBias)),
        fraction(bit_cast<V>((bit_cast<K>(v) & kFraction) | bit_cast<Lane<K>>(T{1})) - T{1}) {}

  OC_INLINE V log() const { return multiply_add(n, splat<V>(kLog2<V>), log1p_unit(fraction)); }

  V n, fraction;
};

// log(1 + v) for a finite v >= 0.
template <class V>
OC_INLINE V log_one_plus(V v) {
  Split<V> split(v + Lane<V>(1));
  split.fraction = split.n == 0 ? v : split.fraction;
  return split.log();
}

// A probability this far outside 0 to 1 has only been rounded.
template <class T>
constexpr T kOvershoot = 1e-3;

// A probability under float32's smallest normal number is read as that.
template <class T>
constexpr T kLeastProbability = 0x1p-126;

template <class V>
OC_INLINE V log_probability(V p) {
  const Split<V> split(greater(p, splat<V>(kLeastProbability<Lane<V>>)));
  // Rounding must not lift the end of an octave over the start of the next.
  return lesser(split.log(), (split.n + Lane<V>(1)) * kLog2<V>);
}

// The gradient for p, from that for its logarithm.
template <class V>
OC_INLINE V through_log_probability(V p, V grad) {
  return p >= kLeastProbability<Lane<V>> ? grad / p : V{};
}

template <class V>
constexpr Lane<V> kWidestExponent = sizeof(Lane<V>) == 4 ? 87 : 708;

// exp(z) for z up to kWidestExponent: exp_negative's reduction holds that far.
template <class V>
OC_INLINE V exponential(V z) {
  return exp_negative(z);
}

template <class V>
OC_INLINE V clamp(V v, Lane<V> low, Lane<V> high) {
  return lesser(greater(v, splat<V>(low)), splat<V>(high));
}

}  // namespace oc
