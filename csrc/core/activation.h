// Softplus and the functions under it, to about an ulp. The C library has no vector forms of these.
#pragma once

#include "core/number.h"

namespace oc {

// 1 + r/k (1 + r/(k+1) (...)) with the divisions folded: the sum of r^(j-k) / j! for j in [k,
// last].
template <int k, int last, class V>
OC_INLINE V exp_series(V r, double factorial) {
  const Lane<V> term = static_cast<Lane<V>>(1 / factorial);
  if constexpr (k == last) {
    return splat<V>(term);
  } else {
    return term + r * exp_series<k + 1, last>(r, factorial * (k + 1));
  }
}

// exp(z) for z <= 0. Results that would be denormal are zero.
template <class V>
OC_INLINE V exp_negative(V z) {
  using T = Lane<V>;
  constexpr bool kFloat = sizeof(T) == 4;
  constexpr T kFloor = kFloat ? -87.3 : -708.3;
  // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  constexpr T kRound = kFloat ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // ln 2 in two parts, the first short enough that its product with an exponent is exact.
  constexpr T kLn2High = kFloat ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  constexpr T kLn2Low = kFloat ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33;

  const V clamped = greater(splat<V>(kFloor), z);
  const V rounded = clamped * T(1.4426950408889634) + kRound;
  const V n = rounded - kRound;
  const V r = clamped - n * kLn2High - n * kLn2Low;
  const V scale =
      bit_cast<V>((bit_cast<Bits<V>>(rounded) & (kFloat ? 0xff : 0x7ff)) << kMantissaBits<V>);
  const V result = exp_series<0, (kFloat ? 7 : 13)>(r, 1) * scale;
  return z < kFloor ? V{} : result;
}

// The sum of 2 q^(j-k+1) / (2j + 1) for j in [k, last].
template <int k, int last, class V>
OC_INLINE V atanh_series(V q) {
  const Lane<V> term = static_cast<Lane<V>>(2.0 / (2 * k + 1));
  if constexpr (k == last) {
    return q * term;
  } else {
    return q * (term + atanh_series<k + 1, last>(q));
  }
}

// log(1 + e) for e in [0, 1], as 2 atanh(e / (2 + e)) with the leading term kept exact.
template <class V>
OC_INLINE V log1p_unit(V e) {
  using T = Lane<V>;
  // Below this the result rounds to e, and the series would pass through denormals, which are slow.
  constexpr T kTiny = sizeof(T) == 4 ? 0x1p-26 : 0x1p-55;
  const V f = greater(splat<V>(kTiny), e);
  const V s = f / (T(2) + f);
  const V result = f - s * (f - atanh_series<1, (sizeof(T) == 4 ? 7 : 16)>(s * s));
  return e < kTiny ? e : result;
}

template <class V>
struct Activated {
  V value, derivative;
};

template <class V>
OC_INLINE Activated<V> relu(V z) {
  return {greater(z, V{}), z > 0 ? splat<V>(1) : V{}};
}

template <class V>
OC_INLINE Activated<V> softplus(V z) {
  const V one = splat<V>(1);
  const V e = exp_negative(-magnitude(z));
  return {greater(z, V{}) + log1p_unit(e), (z > 0 ? one : e) / (one + e)};
}

}  // namespace oc
