// A bitonic sorting network over a power-of-two count of vectors.
//
// It sorts words: integers that have the bits of positive, normal floats, and are compared as
// floats because every instruction set has a fast float minimum. Lanes are sorted on their own
// first. Merging them treats the lane as the high part of an element's position, so all but a few
// stages compare whole vectors and need no shuffle.
#pragma once

#include "core/network.h"
#include "cpu/simd.h"

namespace oc::OC_TARGET {

constexpr int kWordBits = 30;
constexpr int32_t kFirstWord = 1 << 29;
constexpr float kPaddingWord = kLargest<float>;

// Vectors that one pass holds in registers.
constexpr int kBlock = kVectorBytes == 64 ? 16 : 8;

struct Exchange {
  template <class V>
  OC_INLINE void operator()(V& a, V& b) const {
    const V low = Min{}(a, b);
#ifdef __AVX2__
    // The integer units are free meanwhile, and words have the same order there.
    b = bit_cast<V>(greater(bit_cast<Bits<V>>(a), bit_cast<Bits<V>>(b)));
#else
    b = Max{}(a, b);
#endif
    a = low;
  }
};

// One pass over memory: sorts, or cleans, every group of `size` vectors that lie `stride` apart.
template <bool kSort, int kSize = kBlock, class V>
void network_pass(V* v, int count, int size, int stride) {
  if constexpr (kSize > 1) {
    if (size < kSize) return network_pass<kSort, kSize / 2>(v, count, size, stride);
    for (V* span = v; span < v + count; span += kSize * stride) {
      for (V* first = span; first < span + stride; ++first) {
        V held[kSize];
        OC_UNROLL
        for (int i = 0; i < kSize; ++i) held[i] = first[i * stride];
        kSort ? sort_registers<0, kSize, Exchange>(held) : clean_registers<kSize, Exchange>(held);
        OC_UNROLL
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
      for (int i = 0; i < run / 2; ++i) Exchange{}(first[i], first[run - 1 - i]);
    }
    clean_runs(v, count, run / 2);
  }
}

template <int kDistance, class V>
OC_INLINE V clean_across_lanes(V v) {
  if constexpr (kDistance > 0) {
    V other = shuffle<Xor<kDistance>>(v, v);
    Exchange{}(v, other);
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
      Exchange{}(low, high);
      const V rest = shuffle<Blend<kGroup / 2>>(high, low);
      *front = clean_across_lanes<kGroup / 4>(shuffle<Blend<kGroup / 2>>(low, high));
      *back = clean_across_lanes<kGroup / 4>(shuffle<Reverse>(rest, rest));
    }
    clean_runs(v, count, count);
    merge_lanes<2 * kGroup>(v, count);
  }
}

}  // namespace oc::OC_TARGET
