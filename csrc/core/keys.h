// Integers that stand for floats.
#pragma once

#include "core/number.h"

namespace oc {

// Ascending keys put logits in descending order. The two zeros share a key, and every NaN has the
// smallest, as in torch.sort. No float has the largest key, which is left for padding.
template <class V>
OC_INLINE Bits<V> sort_key(V v) {
  using K = Bits<V>;
  const K size = magnitude_bits(v);
  const K key = bit_cast<K>(v) < 0 ? size : -size;
  return v != v ? splat<K>(-kLargest<K>) : key;
}

// Ladder keys number the results that the order repair may use, one integer a rung. Denormals are
// left out and fall on zero's rung, so the order survives flushing them. NaN shares the rung
// of infinity.
template <class V>
constexpr Lane<Bits<V>> kDenormals = (Lane<Bits<V>>{1} << kMantissaBits<V>)-1;

template <class V>
OC_INLINE Bits<V> ladder_key(V v) {
  using K = Bits<V>;
  const K size = magnitude_bits(lesser(magnitude(v), splat<V>(kInfinity<V>)));
  const K rung = greater<K>(size - kDenormals<V>, K{});
  return bit_cast<K>(v) < 0 ? -rung : rung;
}

// The value of v's own rung.
template <class V>
OC_INLINE V on_ladder(V v) {
  return magnitude_bits(v) > kDenormals<V> ? v : V{};
}

// Keys below the rung of -inf give -inf.
template <class V>
OC_INLINE V from_ladder_key(Bits<V> key) {
  using K = Bits<V>;
  const K rung = lesser<K>(key < 0 ? -key : key, splat<K>(ladder_key(kInfinity<V>)));
  const V size = bit_cast<V>(rung + kDenormals<V>);
  return key == 0 ? V{} : (key < 0 ? -size : size);
}

}  // namespace oc
