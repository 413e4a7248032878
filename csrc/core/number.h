// Floating-point basics. V is a float, a double or a GCC vector of either, so one text serves a
// CUDA thread and a SIMD register. That is why these functions select and never branch.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#include "core/args.h"

namespace oc {

template <class V, bool = std::is_arithmetic_v<V>>
struct Traits {
  using Lane = V;
  using Bits = std::conditional_t<sizeof(V) == 8, int64_t, int32_t>;
};

template <class V>
struct Traits<V, false> {
  using Lane = std::decay_t<decltype(V{}[0])>;
  typedef typename Traits<Lane>::Bits Bits __attribute__((vector_size(sizeof(V))));
};

template <class V>
using Lane = typename Traits<V>::Lane;

// Signed integers of the same shape as V.
template <class V>
using Bits = typename Traits<V>::Bits;

template <class V>
constexpr Lane<V> kLargest = std::numeric_limits<Lane<V>>::max();
template <class V>
constexpr Lane<V> kInfinity = std::numeric_limits<Lane<V>>::infinity();
template <class V>
constexpr Lane<V> kNaN = std::numeric_limits<Lane<V>>::quiet_NaN();
template <class V>
constexpr int kMantissaBits = std::numeric_limits<Lane<V>>::digits - 1;

template <class To, class From>
OC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
OC_INLINE V splat(Lane<V> value) {
  return value - V{};
}

// As on x86, both give b when either is NaN.
template <class V>
OC_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
OC_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

// nvcc may fuse each unrolled copy of a * b + c or not, and equal inputs must give equal results.
template <class V>
OC_INLINE V multiply_add(V a, V b, V c) {
#ifdef __CUDA_ARCH__
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

struct Plus {
  template <class V>
  OC_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

template <class V>
OC_INLINE Bits<V> magnitude_bits(V v) {
  return bit_cast<Bits<V>>(v) & kLargest<Bits<V>>;
}

template <class V>
OC_INLINE V magnitude(V v) {
  return bit_cast<V>(magnitude_bits(v));
}

template <class I>
OC_INLINE I ceil_div(I a, I b) {
  return (a + b - 1) / b;
}

OC_INLINE int ceil_log2(int n) {
  int bits = 0;
  while ((1 << bits) < n) ++bits;
  return bits;
}

}  // namespace oc
