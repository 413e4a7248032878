// The threads that share a row: part of a warp, or a block.
//
// Every group has member(), any() and an exclusive scan(), which can also give the `total` over the
// whole group. All threads of the block must call them together. The order of a scan's operations
// is fixed, so its result repeats bit for bit.
#pragma once

#include "cuda/launch.cuh"

namespace oc::cuda {

struct Min {
  template <class V>
  OC_INLINE V operator()(V a, V b) const {
    return lesser(a, b);
  }
};

// The value of any type that `lane`, modulo the warp, holds.
template <class V>
OC_DEVICE V shuffle(V value, int lane) {
  struct Words {
    int word[sizeof(V) / 4];
  } words = bit_cast<Words>(value);
  OC_UNROLL
  for (int i = 0; i < int{sizeof(V) / 4}; ++i)
    words.word[i] = __shfl_sync(0xffffffff, words.word[i], lane);
  return bit_cast<V>(words);
}

// A power-of-two run of lanes.
class WarpGroup {
 public:
  OC_INLINE explicit WarpGroup(int size) : size_(size) {}
  OC_DEVICE int size() const { return size_; }
  OC_DEVICE int member() const { return threadIdx.x & (size_ - 1); }

  OC_DEVICE bool any(bool flag) const {
    const unsigned votes = __ballot_sync(0xffffffff, flag) >> (threadIdx.x % kWarp - member());
    return votes << (kWarp - size_);
  }

  template <Direction kDirection, class V, class Op>
  OC_DEVICE V scan(V value, Op op, V identity, V* total = nullptr) const {
    constexpr int kSign = kDirection == Direction::kForward ? 1 : -1;
    const int me = threadIdx.x, earlier = kSign > 0 ? member() : size_ - 1 - member();
    for (int distance = 1; distance < size_; distance *= 2) {
      const V other = shuffle(value, me - kSign * distance);
      if (distance <= earlier) value = op(other, value);
    }
    if (total) *total = shuffle(value, me + kSign * (size_ - 1 - earlier));
    const V before = shuffle(value, me - kSign);
    return earlier ? before : identity;
  }

 private:
  int size_;
};

class BlockGroup {
 public:
  static constexpr int kLargestValue = 32;

  OC_INLINE BlockGroup(Arena& shared, int size)
      : size_(size), totals_(shared.take<char>(size / kWarp * kLargestValue)) {}
  OC_DEVICE int size() const { return size_; }
  OC_DEVICE int member() const { return threadIdx.x; }
  OC_DEVICE bool any(bool flag) const { return __syncthreads_or(flag); }

  template <Direction kDirection, class V, class Op>
  OC_DEVICE V scan(V value, Op op, V identity, V* total = nullptr) const {
    static_assert(sizeof(V) <= kLargestValue);
    V* const totals = reinterpret_cast<V*>(totals_);
    const int place = kDirection == Direction::kForward ? member() : size_ - 1 - member();
    const V in_warp = WarpGroup(kWarp).scan<kDirection>(value, op, identity);
    if (place % kWarp == kWarp - 1) totals[place / kWarp] = op(in_warp, value);
    __syncthreads();  // every warp's total is there
    V before = identity;
    OC_NO_UNROLL
    for (int warp = 0; warp < place / kWarp; ++warp) before = op(before, totals[warp]);
    if (total) {
      *total = before;
      OC_NO_UNROLL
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
  char* totals_;
};

// A power-of-two count of threads, which beyond a warp must be the whole block.
class RowGroup {
 public:
  OC_INLINE RowGroup(Arena& shared, int size) : lanes_(size), block_(shared, size) {}
  OC_DEVICE int size() const { return lanes_.size(); }
  OC_DEVICE int member() const { return lanes_.member(); }
  OC_DEVICE bool any(bool flag) const { return in_warp() ? lanes_.any(flag) : block_.any(flag); }
  OC_DEVICE void barrier() const { in_warp() ? __syncwarp() : __syncthreads(); }

  template <Direction kDirection, class V, class Op>
  OC_DEVICE V scan(V value, Op op, V identity, V* total = nullptr) const {
    return in_warp() ? lanes_.scan<kDirection>(value, op, identity, total)
                     : block_.scan<kDirection>(value, op, identity, total);
  }

  // Whether the last scan's result must wait for another launch. See wide_rows.cu.
  OC_DEVICE bool pending() const { return false; }

 private:
  OC_DEVICE bool in_warp() const { return size() <= kWarp; }

  WarpGroup lanes_;
  BlockGroup block_;
};

}  // namespace oc::cuda
