// Vectors to and from contiguous tensors of any float type.
#pragma once

#include "core/half.h"
#include "cpu/simd.h"

namespace oc::OC_TARGET {

// Reads up to a vector. Lanes from `count` on hold `padding`.
template <class T, class Stored>
OC_INLINE Vec<T> load_some(const Stored* from, int64_t count, T padding = 0) {
  T lanes[kLanes<T>];
  if (count < kLanes<T>) {
    for (int i = 0; i < kLanes<T>; ++i) lanes[i] = i < count ? convert<T>(from[i]) : padding;
  } else if constexpr (std::is_same_v<T, Stored>) {
    return load<Vec<T>>(from);
  } else {
    OC_NO_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) lanes[i] = convert<T>(from[i]);
  }
  return load<Vec<T>>(lanes);
}

template <class Stored, class V>
OC_INLINE void store_some(Stored* to, int64_t count, V v) {
  if constexpr (std::is_same_v<Lane<V>, Stored>) {
    if (count >= kLanesOf<V>) return store(to, v);
  }
  Lane<V> lanes[kLanesOf<V>];
  store(lanes, v);
  if (count < kLanesOf<V>) {
    for (int i = 0; i < count; ++i) put(to + i, lanes[i]);
  } else {
    OC_NO_UNROLL
    for (int i = 0; i < kLanesOf<V>; ++i) put(to + i, lanes[i]);
  }
}

}  // namespace oc::OC_TARGET
