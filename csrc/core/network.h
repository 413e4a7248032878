// Sorting networks over a power-of-two count of registers. Exchange{}(a, b) puts two in order.
// Registers from kUsed on stand for the largest value, and are not touched.
#pragma once

#include "core/args.h"

namespace oc {

// Batcher's odd-even merge of the two sorted halves of v[kFirst], v[kFirst + kStride], ...
template <int kFirst, int kCount, int kStride, class Exchange, int kUsed, class V>
OC_INLINE void merge_registers(V* v) {
  if constexpr (kCount == 2) {
    if (kFirst + kStride < kUsed) Exchange{}(v[kFirst], v[kFirst + kStride]);
  } else {
    merge_registers<kFirst, kCount / 2, 2 * kStride, Exchange, kUsed>(v);
    merge_registers<kFirst + kStride, kCount / 2, 2 * kStride, Exchange, kUsed>(v);
    OC_UNROLL
    for (int i = 1; i < kCount - 1; i += 2) {
      const int low = kFirst + i * kStride;
      if (low + kStride < kUsed) Exchange{}(v[low], v[low + kStride]);
    }
  }
}

template <int kFirst, int kCount, class Exchange, int kUsed = kFirst + kCount, class V>
OC_INLINE void sort_registers(V* v) {
  if constexpr (kCount > 1) {
    sort_registers<kFirst, kCount / 2, Exchange, kUsed>(v);
    sort_registers<kFirst + kCount / 2, kCount / 2, Exchange, kUsed>(v);
    merge_registers<kFirst, kCount, 1, Exchange, kUsed>(v);
  }
}

// Sorts a bitonic sequence.
template <int kCount, class Exchange, class V>
OC_INLINE void clean_registers(V* v) {
  if constexpr (kCount > 1) {
    OC_UNROLL
    for (int i = 0; i < kCount / 2; ++i) Exchange{}(v[i], v[i + kCount / 2]);
    clean_registers<kCount / 2, Exchange>(v);
    clean_registers<kCount / 2, Exchange>(v + kCount / 2);
  }
}

}  // namespace oc
