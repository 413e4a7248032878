// A stable, descending sort of one row in each lane.
#pragma once

#include "core/arena.h"
#include "core/keys.h"
#include "cpu/layout.h"
#include "cpu/network.h"
#include "cpu/permute.h"

namespace oc::OC_TARGET {

// Whether b belongs strictly before a. NaN comes first.
template <class V>
OC_INLINE auto out_of_order(V a, V b) {
  return (!(b <= a)) & (a == a);
}

// A word is the top of the key with the class below it, so equal logits keep their order. `count`
// is a power of two above every class.
template <class V>
OC_INLINE auto tile_word(V x, int index, int count) {
  const auto key = sort_key(cast<float>(x)) >> (32 - kWordBits);
  return bit_cast<Vec<float, kLanesOf<V>>>(((key & -count) | index) +
                                           (kFirstWord + (1 << (kWordBits - 1))));
}

template <class Layout>
class Sorter;

template <class T>
class Sorter<Tile<T>> {
  using L = Tile<T>;
  using V = typename L::V;
  using Index = typename L::Index;
  using Word = Vec<float, L::kRows>;

 public:
  Sorter(Arena& arena, int width)
      : width_(width), index_bits_(ceil_log2(width)), words_(arena.take<Word>(1 << index_bits_)) {}

  void operator()(const T* x, T* sorted, int32_t* order, Stream ahead) {
    const int width = width_, count = 1 << index_bits_;
    Word* const words = words_;

    for (int i = 0; i < width; ++i) words[i] = tile_word(load<V>(x + i * L::kRows), i, count);
    for (int i = width; i < count; ++i) words[i] = splat<Word>(kPaddingWord);
    sort_lanes(words, count);

    for (int i = 0; i < width; ++i) {
      store(order + i * L::kRows, bit_cast<Index>(words[i]) & (count - 1));
    }
    gather<L::kRows, L::kRows>(x, order, sorted, width * L::kRows, ahead);

    // Logits that differ only in the bits that the word dropped may be swapped.
    for (int i = 1; i < width; ++i) insert(sorted, order, i);
  }

 private:
  // Moves entry `last` up to its place in each lane.
  static OC_INLINE void insert(T* sorted, int32_t* order, int last) {
    for (int at = last * L::kRows; at > 0; at -= L::kRows) {
      const int above = at - L::kRows;
      const V a = load<V>(sorted + above), b = load<V>(sorted + at);
      const auto swap = out_of_order(a, b);
      if (!any(swap)) break;
      const Index i = load<Index>(order + above), j = load<Index>(order + at);
      const Index swap_index = cast<int32_t>(swap);
      store(sorted + above, swap ? b : a);
      store(sorted + at, swap ? a : b);
      store(order + above, swap_index ? j : i);
      store(order + at, swap_index ? i : j);
    }
  }

  int width_, index_bits_;
  Word* words_;
};

}  // namespace oc::OC_TARGET
