// Applying an order to a slab of `kRows` rows, in whole vectors.
//
// These use scalar moves: the hardware's gather is slower than that on many x86 processors. Each
// turn loads everything before it stores, so that no load waits for a store's address.
#pragma once

#include "cpu/simd.h"
#include "cpu/stream.h"
#include "cpu/tuning.h"

namespace oc::OC_TARGET {

// Element i's place under the order, with two indices read at once.
template <int kRows>
OC_INLINE size_t place(const int32_t* order, int i) {
  const uint64_t pair = load<uint64_t>(order + (i & ~1));
  const bool low_half = i % 2 == (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__);
  return (low_half ? pair & 0xffffffff : pair >> 32) * kRows + i % kRows;
}

// In a row that outgrows the cache, fetches the places of a later turn's kStep moves.
template <int kRows, int kStep, class E>
OC_INLINE void fetch_places(const E* by_class, const int32_t* order, int i, int size) {
  if (kRows > 1 || size <= kCachedWidth || i + kMovesAhead >= size) return;
  OC_UNROLL
  for (int j = 0; j < kStep; ++j) __builtin_prefetch(by_class + order[i + kMovesAhead + j], 0, 2);
}

// Each lane's pick among kCount vectors, by a tree of selects on the bits of its index.
template <int kCount, class V>
OC_INLINE V pick(const Lane<V>* from, Bits<V> index) {
  if constexpr (kCount == 1) {
    return load<V>(from);
  } else {
    constexpr int kHalf = kCount > 8 ? 8 : kCount > 4 ? 4 : kCount > 2 ? 2 : 1;
    const V low = pick<kHalf, V>(from, index);
    const V high = pick<kCount - kHalf, V>(from + kHalf * kLanesOf<V>, index);
    return (index & kHalf) != 0 ? high : low;
  }
}

template <int kCount, class T>
void gather_by_picking(const T* from, const int32_t* order, T* to, int size, Stream ahead) {
  if constexpr (kCount > 2) {
    if (size <= (kCount - 2) * kLanes<T>) {
      return gather_by_picking<kCount - 2>(from, order, to, size, ahead);
    }
  }
  for (int i = 0; i < size; i += kLanes<T>) {
    ahead.fetch();
    const auto index = cast<Bits<T>>(load<Vec<int32_t, kLanes<T>>>(order + i));
    store(to + i, pick<kCount, Vec<T>>(from, index));
  }
}

// to[i] = from[order[i]] in each row. `to` may be `order`.
template <int kRows, int kStep, class E>
OC_OUTLINE void gather(const E* from, const int32_t* order, E* to, int size, Stream ahead = {}) {
  if constexpr (kRows >= 8) {
    if (size <= kRows * kRows) return gather_by_picking<kRows>(from, order, to, size, ahead);
  }
  constexpr int kPart = 16 / sizeof(E) < kStep ? 16 / sizeof(E) : kStep;
  for (int i = 0; i < size; i += kStep) {
    ahead.fetch();
    OC_UNROLL
    for (int first = 0; first < kStep; first += kPart) {
      Vec<E, kPart> part{};
      OC_UNROLL
      for (int j = 0; j < kPart; ++j) part[j] = from[place<kRows>(order + i, first + j)];
      store(to + i + first, part);
    }
  }
}

// Gathers two slabs of floats, each in place. Zipped into `pairs`, a class's two values are one
// load.
template <int kRows>
OC_OUTLINE void gather_two(float* a, float* b, const int32_t* order, double* pairs, int size,
                           Stream ahead, Stream also) {
  using V = Vec<float>;
  constexpr int kStep = kLanes<float>;
  for (int i = 0; i < size; i += kStep) {
    const V u = load<V>(a + i), v = load<V>(b + i);
    store(pairs + i, shuffle<Zip<0>>(u, v));
    store(pairs + i + kStep / 2, shuffle<Zip<1>>(u, v));
  }
  for (int i = 0; i < size; i += kStep) {
    ahead.fetch(), also.fetch();
    fetch_places<kRows, kStep>(pairs, order, i, size);
    OC_EACH(part, kStep / 4) {
      const auto two = [&](int j) OC_INLINED {
        return bit_cast<Vec<float, 4>>(
            Vec<double, 2>{pairs[place<kRows>(order + i, 4 * part + j)],
                           pairs[place<kRows>(order + i, 4 * part + j + 1)]});
      };
      const auto first = two(0), second = two(2);
      store(a + i + 4 * part, shuffle<Unzip<0>>(first, second));
      store(b + i + 4 * part, shuffle<Unzip<1>>(first, second));
    }
  }
}

// Every class of a narrow tile looks at every rank for its own number.
template <int kCount, class T>
void scatter_by_matching(const T* from, const int32_t* order, T* to, int size, Stream ahead) {
  if constexpr (kCount > 2) {
    if (size <= (kCount - 2) * kLanes<T>)
      return scatter_by_matching<kCount - 2>(from, order, to, size, ahead);
  }
  Vec<T> held[kCount];
  OC_UNROLL
  for (int c = 0; c < kCount; ++c) held[c] = load<Vec<T>>(to + c * kLanes<T>);
  for (int i = 0; i < size; i += kLanes<T>) {
    ahead.fetch();
    const auto index = cast<Bits<T>>(load<Vec<int32_t, kLanes<T>>>(order + i));
    const Vec<T> value = load<Vec<T>>(from + i);
    OC_UNROLL
    for (int c = 0; c < kCount; ++c) held[c] = index == c ? value : held[c];
  }
  OC_UNROLL
  for (int c = 0; c < kCount; ++c) store(to + c * kLanes<T>, held[c]);
}

// to[order[i]] = from[i] in each row.
template <int kRows, int kStep, class E>
OC_OUTLINE void scatter(const E* from, const int32_t* order, E* to, int size, Stream ahead = {}) {
  if constexpr (kRows >= 8) {
    constexpr int kMost = kRows * 3 / 4;
    if (size <= kMost * kRows) return scatter_by_matching<kMost>(from, order, to, size, ahead);
  }
  constexpr int kPart = kStep < 8 ? kStep : 8;
  for (int i = 0; i < size; i += kStep) {
    ahead.fetch();
    fetch_places<kRows, kStep>(to, order, i, size);
    OC_UNROLL
    for (int first = 0; first < kStep; first += kPart) {
      size_t at[kPart];
      E held[kPart];
      OC_UNROLL
      for (int j = 0; j < kPart; ++j) {
        at[j] = place<kRows>(order + i, first + j);
        held[j] = from[i + first + j];
      }
      OC_UNROLL
      for (int j = 0; j < kPart; ++j) to[at[j]] = held[j];
    }
  }
}

}  // namespace oc::OC_TARGET
