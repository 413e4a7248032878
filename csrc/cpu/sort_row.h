// A stable, descending sort of one long row.
//
// Logits are placed on an even grid between the row's extremes. The grid point and the class fit
// in one word for the network, and the few logits that share a point are put right afterwards. A
// row too long for that is first dealt into buckets on a coarse grid. Rows that the grid cannot
// tell apart, such as probabilities over many decades, fall to the radix sort.
#pragma once

#include "cpu/radix.h"
#include "cpu/sort_tile.h"
#include "cpu/tuning.h"

namespace oc::OC_TARGET {

// Maps logits to points in [0, points), never reversing their order.
template <class T>
class Grid {
  using V = Vec<T>;
  // Logits this far down are masks. They take the last point and do not stretch the grid.
  static constexpr T kMask = -9999;

 public:
  // Reads up to a vector past the end of x.
  Grid(const T* x, int count, int points) : last_(static_cast<T>(points - 1)) {
    V high = splat<V>(-kLargest<T>), low = splat<V>(kLargest<T>);
    const auto include = [&](V v) OC_INLINED {
      high = Max{}(v, high);
      low = Min{}(v > kMask ? v : splat<V>(kLargest<T>), low);
    };
    int i = 0;
    for (; i + kLanes<T> < count; i += kLanes<T>) include(load<V>(x + i));
    include(iota<V>() < static_cast<T>(count - i) ? load<V>(x + i) : splat<V>(kNaN<T>));
    top_ = reduce(high, Max{})[0];
    const T range = top_ - reduce(low, Min{})[0];
    scale_ = range > 0 ? lesser((last_ - 1) / range, kLargest<T>) : 1;
  }

  OC_INLINE auto operator()(V v) const {
    return cast<int32_t>(Min{}(Max{}((top_ - v) * scale_, V{}), splat<V>(last_)));
  }

 private:
  T last_, top_, scale_;
};

template <class T>
class Sorter<Row<T>> {
  using V = Vec<T>;
  using Index = typename Row<T>::Index;
  using Word = Vec<float>;
  static constexpr int kStep = kLanes<T>;
  static constexpr int kSquare = kLanes<float> * kLanes<float>;

 public:
  Sorter(Arena& arena, int width) : width_(width) {
    const int network = greater(1 << ceil_log2(lesser(width, kNetworkWidth)), kSquare);
    words_ = arena.take<float>(network);
    ranked_ = arena.take<int32_t>(network);
    spare_values_ = arena.take<T>(width + kStep);
    spare_order_ = arena.take<int32_t>(width + kStep);
    if (width > kNetworkWidth) starts_ = arena.take<int>(kMaxBuckets + 2);
  }

  // Reads and writes up to a vector past the end of each buffer.
  void operator()(const T* x, T* sorted, int32_t* order, Stream ahead) {
    if (width_ > kNetworkWidth) return sort_buckets(x, sorted, order);
    sort_roughly(x, width_, sorted, order, ahead);
    finish(sorted, order, width_, spare_values_, spare_order_);
  }

 private:
  void sort_roughly(const T* x, int count, T* sorted, int32_t* order, Stream ahead = {}) {
    const int size = greater(1 << ceil_log2(count), kSquare), index_bits = ceil_log2(size);
    const Grid<T> grid(x, count, 1 << (kWordBits - index_bits));
    float* const words = words_;
    int32_t* const ranked = ranked_;
    for (int i = 0; i < count; i += kStep) {
      store(words + i, (grid(load<V>(x + i)) << index_bits) + (iota<Index>() + (kFirstWord + i)));
    }
    for (int i = count; i < size; ++i) words[i] = kPaddingWord;

    constexpr int kSide = kLanes<float>;
    const int vectors = size / kSide;
    Word* const v = reinterpret_cast<Word*>(words);
    sort_lanes(v, vectors);
    merge_lanes(v, vectors);
    for (int first = 0; first < vectors; first += kSide) {
      Word square[kSide];
      OC_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = v[first + i];
      transpose(square);
      OC_UNROLL
      for (int i = 0; i < kSide; ++i) store(ranked + i * vectors + first, square[i]);
    }

    for (int i = 0; i < count; i += kStep) {
      store(order + i, lesser(load<Index>(ranked + i) & (size - 1), splat<Index>(count - 1)));
    }
    gather<1, kStep>(x, order, sorted, count, ahead);
  }

  // An insertion sort that skips ordered stretches, and gives up if the row needs too much of it.
  static void finish(T* sorted, int32_t* order, int count, T* spare_values, int32_t* spare_order) {
    int budget = 4 * count;
    for (int first = 1; first < count; first += kStep) {
      if (!any(out_of_order(load<V>(sorted + first - 1), load<V>(sorted + first)))) continue;
      for (int i = first; i < lesser(first + kStep, count); ++i) {
        const T value = sorted[i];
        if (!out_of_order(sorted[i - 1], value)) continue;
        const int32_t index = order[i];
        int at = i;
        for (; at > 0 && out_of_order(sorted[at - 1], value); --at) {
          sorted[at] = sorted[at - 1];
          order[at] = order[at - 1];
        }
        sorted[at] = value;
        order[at] = index;
        budget -= i - at;
        if (budget < 0) return radix_sort(sorted, order, count, spare_values, spare_order);
      }
    }
  }

  void sort_buckets(const T* x, T* sorted, int32_t* order) {
    const int width = width_, buckets = lesser(width / kMeanBucket, kMaxBuckets);
    T* const dealt = spare_values_;
    int32_t* const classes = spare_order_;
    int* const starts = starts_;

    // Until the buckets are sorted, `order` holds each logit's bucket.
    const Grid<T> grid(x, width, buckets);
    for (int i = 0; i < width; i += kStep) store(order + i, grid(load<V>(x + i)));
    memset(starts, 0, (buckets + 2) * sizeof(int));
    OC_UNROLL
    for (int i = 0; i < width; ++i) ++starts[order[i] + 2];
    for (int b = 1; b <= buckets; ++b) starts[b + 1] += starts[b];
    int* const ends = starts + 1;
    const auto deal = [=](int i) OC_INLINED {
      const int at = ends[order[i]]++;
      dealt[at] = x[i];
      classes[at] = i;
      return at;
    };
    if (width <= kCachedWidth) {
      OC_UNROLL
      for (int i = 0; i < width; ++i) deal(i);
    } else {
      // The hardware follows a few streams of writes, and here are thousands.
      OC_UNROLL
      for (int i = 0; i < width; ++i) {
        const int at = deal(i);
        fetch_lines(dealt + at, kCacheLine, 1);
        fetch_lines(classes + at, kCacheLine, 1);
      }
    }

    // Small neighbours share one network.
    for (int b = 0, first = 0; first < width; ++b) {
      const int room = greater(1 << ceil_log2(ends[b] - first), kSquare);
      while (b + 1 < buckets && ends[b + 1] - first <= room) ++b;
      const int count = ends[b] - first;
      if (count > kNetworkWidth) {
        memcpy(sorted + first, dealt + first, count * sizeof(T));
        memcpy(order + first, classes + first, count * sizeof(int32_t));
      } else if (count > 0) {
        sort_roughly(dealt + first, count, sorted + first, order + first);
        gather<1, kStep>(classes + first, order + first, order + first, count);
      }
      finish(sorted + first, order + first, count, dealt + first, classes + first);
      first += count;
    }
  }

  int width_;
  float* words_;
  int32_t* ranked_;
  T* spare_values_;
  int32_t* spare_order_;
  int* starts_ = nullptr;
};

}  // namespace oc::OC_TARGET
