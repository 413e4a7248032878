// A bitonic sorting network over a power-of-two count of vectors.
//
// It sorts words: integers that have the bits of positive, normal floats, and are compared as
// floats because every instruction set has a fast float minimum. Lanes are sorted on their own
// first. Merging them treats the lane as the high part of an element's position, so all but a few
// stages compare whole vectors and need no shuffle.
#pragma once

#include "cpu/simd.h"

namespace oc::OC_TARGET {

constexpr int kWordBits = 30;
constexpr int32_t kFirstWord = 1 << 29;
constexpr float kPaddingWord = kLargest<float>;

// Vectors that one pass holds in registers.
constexpr int kBlock = kVectorBytes == 64 ? 16 : 8;

template <class V>
OC_INLINE void exchange(V& a, V& b) {
  const V low = Min{}(a, b);
  b = Max{}(a, b);
  a = low;
}

// Batcher's odd-even merge of the two sorted halves of v[kFirst], v[kFirst + kStride], ...
template <int kFirst, int kCount, int kStride, class V>
OC_INLINE void merge_registers(V* v) {
  if constexpr (kCount == 2) {
    exchange(v[kFirst], v[kFirst + kStride]);
  } else {
    merge_registers<kFirst, kCount / 2, 2 * kStride>(v);
    merge_registers<kFirst + kStride, kCount / 2, 2 * kStride>(v);
#pragma GCC unroll 8
    for (int i = 1; i < kCount - 1; i += 2) {
      exchange(v[kFirst + i * kStride], v[kFirst + (i + 1) * kStride]);
    }
  }
}

template <int kFirst, int kCount, class V>
OC_INLINE void sort_registers(V* v) {
  if constexpr (kCount > 1) {
    sort_registers<kFirst, kCount / 2>(v);
    sort_registers<kFirst + kCount / 2, kCount / 2>(v);
    merge_registers<kFirst, kCount, 1>(v);
  }
}

template <int kCount, class V>
OC_INLINE void clean_registers(V* v) {
  if constexpr (kCount > 1) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) exchange(v[i], v[i + kCount / 2]);
    clean_registers<kCount / 2>(v);
    clean_registers<kCount / 2>(v + kCount / 2);
  }
}

// One pass over memory: sorts, or cleans, every group of `size` vectors that lie `stride` apart.
template <bool kSort, int kSize = kBlock, class V>
void network_pass(V* v, int count, int size, int stride) {
  if constexpr (kSize > 1) {
    if (size < kSize) return network_pass<kSort, kSize / 2>(v, count, size, stride);
    for (V* span = v; span < v + count; span += kSize * stride) {
      for (V* first = span; first < span + stride; ++first) {
        V held[kSize];
#pragma GCC unroll 16
        for (int i = 0; i < kSize; ++i) held[i] = first[i * stride];
        kSort ? sort_registers<0, kSize>(held) : clean_registers<kSize>(held);
#pragma GCC unroll 16
        for (int i = 0; i < kSize; ++i) first[i * stride] = held[i];
      }
    }
  }
}

// Sorts every bitonic run of `run` vectors, lane by lane.
template <class V>
void clean_runs(V* v, int count, int run) {
  while (run > 1) {
    const int size = run > kBlock ? lesser(run / kBlock, kBlock / 2) : run;
    run /= size;
    network_pass<false>(v, count, size, run);
  }
}

// Sorts each lane.
template <class V>
void sort_lanes(V* v, int count) {
  network_pass<true>(v, count, count, 1);
  for (int run = 2 * kBlock; run <= count; run *= 2) {
    for (V* first = v; first < v + count; first += run) {
      for (int i = 0; i < run / 2; ++i) exchange(first[i], first[run - 1 - i]);
    }
    clean_runs(v, count, run / 2);
  }
}

template <int kDistance, class V>
OC_INLINE V clean_across_lanes(V v) {
  if constexpr (kDistance > 0) {
    V other = shuffle<Xor<kDistance>>(v, v);
    exchange(v, other);
    return clean_across_lanes<kDistance / 2>(shuffle<Blend<kDistance>>(v, other));
  } else {
    return v;
  }
}

// Merges sorted lanes until lane 0 holds the smallest `count` words, lane 1 the next, and so on.
template <int kGroup = 2, class V>
void merge_lanes(V* v, int count) {
  if constexpr (kGroup <= kLanesOf<V>) {
    using Reverse = Xor<kGroup - 1>;
    for (V *front = v, *back = v + count - 1; front < back; ++front, --back) {
      V low = *front, high = shuffle<Reverse>(*back, *back);
      exchange(low, high);
      const V rest = shuffle<Blend<kGroup / 2>>(high, low);
      *front = clean_across_lanes<kGroup / 4>(shuffle<Blend<kGroup / 2>>(low, high));
      *back = clean_across_lanes<kGroup / 4>(shuffle<Reverse>(rest, rest));
    }
    clean_runs(v, count, count);
    merge_lanes<2 * kGroup>(v, count);
  }
}

}  // namespace oc::OC_TARGET
