// A stable radix sort, whose time does not depend on how the logits are spread.
#pragma once

#include "core/keys.h"

namespace oc::OC_TARGET {

// Sorts the pairs (values[i], order[i]) in place, descending. The spare buffers hold `count` each.
template <class T>
void radix_sort(T* values, int32_t* order, int count, T* spare_values, int32_t* spare_order) {
  using Key = std::make_unsigned_t<Bits<T>>;
  constexpr int kPasses = sizeof(T);
  const auto digit = [](T v, int pass) {
    const Key key = static_cast<Key>(sort_key(v)) ^ Key { 1 } << (8 * kPasses - 1);
    return key >> 8 * pass & 255;
  };

  int starts[kPasses][256] = {};
  for (int i = 0; i < count; ++i) {
    for (int pass = 0; pass < kPasses; ++pass) ++starts[pass][digit(values[i], pass)];
  }

  T* const value_buffers[] = {values, spare_values};
  int32_t* const order_buffers[] = {order, spare_order};
  for (int pass = 0; pass < kPasses; ++pass) {
    int total = 0;
    for (int& start : starts[pass]) {
      const int size = start;
      start = total;
      total += size;
    }
    const int from = pass % 2, to = 1 - from;
    for (int i = 0; i < count; ++i) {
      const T v = value_buffers[from][i];
      const int at = starts[pass][digit(v, pass)]++;
      value_buffers[to][at] = v;
      order_buffers[to][at] = order_buffers[from][i];
    }
  }
}

}  // namespace oc::OC_TARGET
