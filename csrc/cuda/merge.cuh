// Merges of entries that carry their whole key and class, for what spans more than one block's row.
#pragma once

#include "core/keys.h"
#include "cuda/launch.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {

// The class breaks ties, so no two entries are equal and any sort of them is stable.
template <class T>
struct alignas(2 * sizeof(T)) Entry {
  Bits<T> key;
  Bits<T> index;

  static OC_DEVICE Entry padding() { return {kLargest<Bits<T>>, 0}; }

  OC_DEVICE bool operator<(Entry other) const {
    if constexpr (sizeof(T) == 4) {
      return word() < other.word();
    } else {
      return key < other.key || (key == other.key && index < other.index);
    }
  }

  // The inverse of sort_key, but for the sign of a zero and the bits of a NaN.
  OC_DEVICE T logit() const { return key > 0 ? -bit_cast<T>(key) : bit_cast<T>(-key); }

 private:
  OC_DEVICE int64_t word() const {
    return static_cast<uint64_t>(key) << 32 | static_cast<uint32_t>(index);
  }
};

// Entries in shared memory. Threads that take consecutive ones would share banks, so a gap follows
// every 128 bytes.
template <class T>
class SharedEntries {
 public:
  OC_INLINE SharedEntries(Arena& shared, int count) : all_(shared.take<Entry<T>>(place(count))) {}
  OC_DEVICE Entry<T>& operator[](int i) const { return all_[place(i)]; }

  // Entry i + offset, for a constant offset that crosses the same gaps from i as it does from 0.
  OC_DEVICE Entry<T>& at(int i, int offset) const { return (all_ + place(i))[place(offset)]; }

 private:
  static OC_INLINE unsigned place(unsigned i) { return i + i / (128 / sizeof(Entry<T>)); }

  Entry<T>* all_;
};

// Two sorted runs that lie end to end, in shared or global memory.
struct Runs {
  int first, middle, end;

  // The runs of length `run` that are merged to give rank `at`, out of `count` entries.
  static OC_DEVICE Runs around(int at, int run, int count) {
    const int first = at & -(2 * run);
    return {lesser(first, count), lesser(first + run, count), lesser(first + 2 * run, count)};
  }

  // Whether more than `guess` of the `taken` first entries of the merge come from the first run.
  template <class Entries>
  OC_DEVICE bool exceeds(const Entries& entries, int taken, int guess) const {
    const auto a = entries[first + guess], b = entries[middle + taken - 1 - guess];
    return a < b;
  }

  OC_DEVICE int fewest(int taken) const { return greater(0, taken - (end - middle)); }
  OC_DEVICE int most(int taken) const { return lesser(taken, middle - first); }

  // How many of them do.
  template <class Entries>
  OC_DEVICE int split(const Entries& entries, int taken) const {
    int low = fewest(taken), high = most(taken);
    while (low < high) {
      const int guess = (low + high) >> 1;
      if (exceeds(entries, taken, guess)) {
        low = guess + 1;
      } else {
        high = guess;
      }
    }
    return low;
  }

  // The same by a whole warp, which tries several guesses at once: global memory is slow to answer.
  template <class Entries>
  OC_DEVICE int split_by_warp(const Entries& entries, int taken) const {
    int low = fewest(taken), high = most(taken);
    while (low < high) {
      const int step = ceil_div(high - low, kMergeGuesses),
                guess = low + threadIdx.x % kWarp * step;
      const int passed =
          __popc(__ballot_sync(0xffffffff, guess < high && exceeds(entries, taken, guess)));
      high = lesser(high, low + passed * step);
      low += passed ? (passed - 1) * step + 1 : 0;
    }
    return low;
  }

  // The entries of the merge from `at` on, and padding past its end.
  template <class Entries, class E, int kCount>
  OC_DEVICE void merge(const Entries& entries, int at, E (&merged)[kCount]) const {
    const int taken = lesser(at, end) - first, from_first = split(entries, taken);
    int i = first + from_first, j = middle + taken - from_first;
    E a = E::padding(), b = a;
    if (i < middle) a = entries[i];
    if (j < end) b = entries[j];
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const bool second = b < a;
      merged[k] = second ? b : a;
      const int next = second ? ++j : ++i;
      E refill = E::padding();
      if (next < (second ? end : middle)) refill = entries[next];
      a = second ? a : refill;
      b = second ? refill : b;
    }
  }
};

}  // namespace oc::cuda
