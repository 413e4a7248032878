// For each row of a matrix, the first row that is equal to it. See reference/equal_rows.py for why.
//
// The rows go into a hash table that is at most half full, and is probed in order.
#pragma once

#include "core/number.h"

namespace oc {

struct EqualRowsArgs {
  int64_t rows;
  int width;
  Array x, first;
  OC_FIELDS(rows, width, x, first)
};

template <class T>
class HashedRows {
 public:
  OC_INLINE explicit HashedRows(const EqualRowsArgs& args) : args_(args), bits_(1) {
    while (size() < 2 * args.rows) ++bits_;
  }

  OC_INLINE int64_t size() const { return int64_t{1} << bits_; }
  OC_INLINE int64_t after(int64_t place) const { return (place + 1) & (size() - 1); }

  // Where the search for a row starts.
  OC_INLINE int64_t home(int64_t row) const {
    // Odd, with well mixed bits: 2^64 over the golden ratio.
    constexpr uint64_t kFactor = 0x9e3779b97f4a7c15;
    uint64_t hash = 0;
    for (int i = 0; i < args_.width; ++i) hash = (hash ^ hash >> 32 ^ word(row, i)) * kFactor;
    return (hash ^ hash >> 32) * kFactor >> (64 - bits_);
  }

  OC_INLINE bool equal(int64_t one, int64_t other) const {
    for (int i = 0; i < args_.width; ++i) {
      if (word(one, i) != word(other, i)) return false;
    }
    return true;
  }

 private:
  // Bits, so that a NaN equals itself. The sum clears the sign of zero.
  OC_INLINE Bits<T> word(int64_t row, int i) const {
    return bit_cast<Bits<T>>(args_.x.as<T>()[row * args_.width + i] + T(0));
  }

  EqualRowsArgs args_;
  int bits_;
};

}  // namespace oc
