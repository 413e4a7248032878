// The threads that share a row: one thread, part of a warp, or a block.
//
// Every group has member(), an exclusive scan() and any(). All threads of the block must call them
// together. The order of a scan's operations is fixed, so its result repeats bit for bit.
#pragma once

#include "cuda/launch.cuh"

namespace oc::cuda {

struct Min {
  template <class V>
  OC_INLINE V operator()(V a, V b) const {
    return lesser(a, b);
  }
};

// The value of any type that `lane` holds.
template <class V>
OC_DEVICE V shuffle(V value, int lane) {
  struct Words {
    int word[sizeof(V) / 4];
  } words = bit_cast<Words>(value);
  OC_UNROLL
  for (int& word : words.word) word = __shfl_sync(0xffffffff, word, lane);
  return bit_cast<V>(words);
}

struct ThreadGroup {
  static constexpr int kMaxThreads = 128;

  OC_INLINE ThreadGroup(Arena&, int) {}
  OC_DEVICE int size() const { return 1; }
  OC_DEVICE int member() const { return 0; }
  OC_DEVICE bool any(bool flag) const { return flag; }

  template <Direction, class V, class Op>
  OC_DEVICE V scan(V, Op, V identity) const {
    return identity;
  }
};

// A power-of-two run of lanes.
class WarpGroup {
 public:
  static constexpr int kMaxThreads = 256;

  OC_INLINE explicit WarpGroup(int size) : size_(size) {}
  OC_INLINE WarpGroup(Arena&, int size) : size_(size) {}
  OC_DEVICE int size() const { return size_; }
  OC_DEVICE int member() const { return threadIdx.x & (size_ - 1); }

  OC_DEVICE bool any(bool flag) const {
    const unsigned votes = __ballot_sync(0xffffffff, flag) >> (threadIdx.x % kWarp - member());
    return votes << (kWarp - size_);
  }

  template <Direction kDirection, class V, class Op>
  OC_DEVICE V scan(V value, Op op, V identity) const {
    constexpr int kSign = kDirection == Direction::kForward ? 1 : -1;
    const int lane = threadIdx.x % kWarp, earlier = kSign > 0 ? member() : size_ - 1 - member();
    for (int distance = 1; distance < size_; distance *= 2) {
      const V other = shuffle(value, (lane - kSign * distance) & (kWarp - 1));
      if (distance <= earlier) value = op(other, value);
    }
    const V before = shuffle(value, (lane - kSign) & (kWarp - 1));
    return earlier ? before : identity;
  }

 private:
  int size_;
};

class BlockGroup {
 public:
  static constexpr int kMaxThreads = 512;
  static constexpr int kLargestValue = 16;

  OC_INLINE BlockGroup(Arena& shared, int size)
      : size_(size), slots_(shared.take<char>(size / kWarp * kLargestValue)) {}
  OC_DEVICE int size() const { return size_; }
  OC_DEVICE int member() const { return threadIdx.x; }
  OC_DEVICE bool any(bool flag) const { return __syncthreads_or(flag); }

  // Also leaves op over the whole block in `total`, if that is given.
  template <Direction kDirection, class V, class Op>
  OC_DEVICE V scan(V value, Op op, V identity, V* total = nullptr) const {
    static_assert(sizeof(V) <= kLargestValue);
    V* const totals = reinterpret_cast<V*>(slots_);
    const int place = kDirection == Direction::kForward ? member() : size_ - 1 - member();
    const V in_warp = WarpGroup(kWarp).scan<kDirection>(value, op, identity);
    if (place % kWarp == kWarp - 1) totals[place / kWarp] = op(in_warp, value);
    __syncthreads();  // every warp's total is there
    V before = identity;
    for (int warp = 0; warp < place / kWarp; ++warp) before = op(before, totals[warp]);
    if (total) {
      *total = before;
      for (int warp = place / kWarp; warp < size_ / kWarp; ++warp)
        *total = op(*total, totals[warp]);
    }
    __syncthreads();  // the next scan overwrites the totals
    return op(before, in_warp);
  }

  template <class V, class Op>
  OC_DEVICE V reduce(V value, Op op, V identity) const {
    V total;
    scan<Direction::kForward>(value, op, identity, &total);
    return total;
  }

 private:
  int size_;
  char* slots_;
};

}  // namespace oc::cuda
