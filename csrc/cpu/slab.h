// Moving rows between tensors of any strides and type and a kernel's slabs.
#pragma once

#include "core/arena.h"
#include "core/half.h"
#include "cpu/layout.h"
#include "cpu/permute.h"
#include "cpu/records.h"
#include "cpu/tuning.h"

namespace oc::OC_TARGET {

// Copies between a tensor and a dense buffer, in the direction that kWrite names.
template <bool kWrite, class Stored, class E>
OC_INLINE void copy_strided(Stored* __restrict tensor, int64_t stride, E* __restrict dense,
                            int count) {
  for (int i = 0; i < count; ++i) {
    kWrite ? put(tensor + i * stride, dense[i]) : put(dense + i, tensor[i * stride]);
  }
}

template <bool kWrite, class Stored, class E>
OC_INLINE void copy_run(Stored* tensor, int64_t stride, E* dense, int count) {
  // With a constant stride the loop vectorises.
  stride == 1 ? copy_strided<kWrite>(tensor, 1, dense, count)
              : copy_strided<kWrite>(tensor, stride, dense, count);
}

// One worker's current rows, and what it can do with slabs of them.
template <class L>
class Slabs {
  using T = typename L::T;
  using V = typename L::V;
  using Index = typename L::Index;
  static constexpr int kRows = L::kRows, kStep = kLanes<T>;

 public:
  Slabs(Arena& arena, const RowArgs& args)
      : args_(args), width_(args.width), size_(ceil_div(width_ * kRows, kStep) * kStep) {
    if (kRows > 1) staging_ = arena.take<T>(capacity());
  }

  // Elements in a slab, in whole vectors. A Row ends in up to a vector of padding.
  int size() const { return size_; }

  // A new slab, with room for a few vectors after it.
  template <class E>
  E* take(Arena& arena, int slabs = 1) const {
    return arena.take<E>(slabs * capacity());
  }

  // `end` is where this worker's slabs end.
  void seek(int64_t slab, int64_t end) {
    first_ = slab * kRows;
    owns_next_ = slab + 1 < end && first_ + 2 * kRows <= args_.rows() && size_ >= 3;
    rows_ = static_cast<int>(lesser<int64_t>(kRows, args_.rows() - first_));
  }

  // Whether a full slab follows, and is this worker's.
  bool owns_next() const { return owns_next_; }

  // The memory of the slab after this one.
  OC_INLINE Stream ahead(const View& view) const {
    if (!view.data || width_ > kPrefetchWidth) return {};
    const int64_t size = element_size(view.dtype);
    const bool side_by_side = kRows > 1 && args_.inner > 1;
    const int64_t start = args_.offset(view, first_ + (side_by_side ? 2 : 1) * kRows);
    return {reinterpret_cast<uintptr_t>(view.data) + start * size,
            (side_by_side ? view.class_stride : kStep) * size};
  }

  // Lanes past the last row read as zero, and a Row's padding as `padding`.
  template <class E>
  void read(const View& view, E* slab, E padding = 0) const {
    visit<E>(view, [&](auto* data) { transfer<false>(view, data, slab); });
    pad(slab, padding);
  }

  template <class E>
  void write(const View& view, E* slab) const {
    visit<E>(view, [&](auto* data) { transfer<true>(view, data, slab); });
  }

  template <class E>
  void pad(E* slab, E padding) const {
    if (kRows == 1) store(slab + width_, splat<Vec<E, kStep>>(padding));
  }

  // A Row's padding keeps its place under any order.
  void pad_order(int32_t* order) const {
    if (kRows == 1) store(order + width_, iota<Index>() + width_);
  }

  // The saved order is the slab itself, narrowed, so it costs no transpose in either direction.
  template <bool kWrite>
  void transfer_saved_order(int32_t* order) const {
    const int rows = rows_, count = width_ * kRows;
    const uint32_t last = width_ - 1;
    visit_order(args_.order, [&](auto* data) {
      data += first_ * width_;
      if (width_ <= kPrefetchWidth) fetch_lines(data, count * sizeof *data, count * sizeof *data);
      // Only a misuse of the registered op can bring an index out of range.
      const auto move = [=](int saved, int i) {
        kWrite ? put(data + saved, order[i]) : put(order + i, lesser<uint32_t>(data[saved], last));
      };
      if (rows == kRows) {
        _Pragma("omp simd") for (int i = 0; i < count; ++i) move(i, i);
        return;
      }
      if (!kWrite) memset(order, 0, count * sizeof(int32_t));
      int saved = 0;
      for_each_present([&](int i, int) { move(saved++, i); });
    });
    if (!kWrite) pad_order(order);
  }

  // Forces an order from outside into range, and writes NaN into `spoiled` where it was not.
  void bound_order(int32_t* order, T* spoiled) const {
    const uint32_t width = width_;
    uint32_t highest = 0;
    for (uint32_t i = 0; i < width * kRows; ++i) highest = greater<uint32_t>(highest, order[i]);
    for (uint32_t i = 0; highest >= width && i < width * kRows; ++i) {
      if (static_cast<uint32_t>(order[i]) < width) continue;
      order[i] = 0;
      spoiled[i] = kNaN<T>;
    }
    pad_order(order);
  }

  void gather(const T* from, const int32_t* order, T* to, Stream ahead) const {
    if (is_sparse()) {
      fill(to, 0);
      return for_each_present([=](int i, int r) { to[i] = from[order[i] * kRows + r]; });
    }
    OC_TARGET::gather<kRows, kStep>(from, order, to, size_, ahead);
  }

  // Gathers `a` and `b`, each in place. `spare` has room for both.
  void gather_two(T* a, T* b, const int32_t* order, T* spare, Stream ahead, Stream also) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!is_sparse() && size_ > kRows * kRows) {
        return OC_TARGET::gather_two<kRows>(a, b, order, reinterpret_cast<double*>(spare), size_,
                                            ahead, also);
      }
    }
    memcpy(spare, a, size_ * sizeof(T));
    gather(spare, order, a, ahead);
    memcpy(spare, b, size_ * sizeof(T));
    gather(spare, order, b, also);
  }

  void scatter(const T* from, const int32_t* order, T* to, Stream ahead) const {
    if (is_sparse())
      return for_each_present([=](int i, int r) { to[order[i] * kRows + r] = from[i]; });
    OC_TARGET::scatter<kRows, kStep>(from, order, to, size_, ahead);
  }

  void fill(T* slab, T value) const {
    for (int i = 0, size = size_; i < size; i += kStep) store(slab + i, splat<V>(value));
  }

  // Sets the rows whose lanes are true in `which`.
  void fill_rows(T* slab, Bits<V> which, T value) const {
    for (int i = 0, size = size_; i < size; i += kStep) {
      store(slab + i, which ? splat<V>(value) : load<V>(slab + i));
    }
  }

  template <class E>
  void reverse(E* slab) const {
    struct Class {
      E lanes[kRows];
    };
    for (int front = 0, back = width_ - 1; front < back; ++front, --back) {
      const Class held = load<Class>(slab + front * kRows);
      store(slab + front * kRows, load<Class>(slab + back * kRows));
      store(slab + back * kRows, held);
    }
  }

 private:
  // A tile with so few rows that moving them one by one beats moving whole vectors.
  bool is_sparse() const { return 4 * rows_ <= kRows; }

  template <class F>
  void for_each_present(F f) const {
    for (int r = 0, rows = rows_, size = size_; r < rows; ++r) {
      for (int i = r; i < size; i += kRows) f(i, r);
    }
  }

  size_t capacity() const { return size_ + 5 * kStep; }

  template <bool kWrite, class Stored, class E>
  void transfer(const View& view, Stored* data, E* slab) const {
    const int width = width_, rows = rows_;
    const int64_t inner = args_.inner, stride = view.class_stride;
    Stored* const first = data + args_.offset(view, first_);
    if constexpr (kRows == 1) {
      copy_run<kWrite>(first, stride, slab, width);
    } else if (is_sparse()) {
      if (!kWrite) memset(slab, 0, size_ * sizeof(E));
      for (int r = 0; r < rows; ++r) {
        Stored* const row = data + args_.offset(view, first_ + r);
        for (int i = 0; i < width; ++i) {
          kWrite ? put(row + i * stride, slab[i * kRows + r])
                 : put(slab + i * kRows + r, row[i * stride]);
        }
      }
    } else if (rows == kRows && inner > 1 && view.inner_stride == 1 &&
               first_ % inner + kRows <= inner) {
      // The tensor has rows side by side already.
      for (int i = 0; i < width; ++i) {
        copy_run<kWrite>(first + i * stride, 1, slab + i * kRows, kRows);
      }
    } else {
      E* const staging = reinterpret_cast<E*>(staging_);
      const bool dense = inner == 1 && stride == 1 && view.outer_stride == width;
      if constexpr (std::is_same_v<Stored, E>) {
        // A transpose reads or writes up to three values too far, which the next slab must cover.
        if (dense && owns_next_)
          return kWrite ? transpose_out(slab, first) : transpose_in(first, slab);
      }
      if (kWrite) transpose_out(slab, staging);
      if (dense) {
        copy_run<kWrite>(first, 1, staging, rows * width);
      } else {
        for (int r = 0; r < rows; ++r) {
          copy_run<kWrite>(data + args_.offset(view, first_ + r), stride, staging + r * width,
                           width);
        }
      }
      if (!kWrite) {
        if (rows < kRows) memset(staging + rows * width, 0, (kRows - rows) * width * sizeof(E));
        transpose_in(staging, slab);
      }
    }
  }

  template <class E>
  void transpose_in(const E* rows, E* slab) const {
    const size_t width = width_;
    for (size_t i = 0; i < width; i += 4) {
      Vec<E, kRows> classes[4];
      load_records(Pitched<const E>{rows + i, width}, classes);
      OC_UNROLL
      for (int k = 0; k < 4; ++k) store(slab + (i + k) * kRows, classes[k]);
    }
  }

  // The last four classes spill into the start of each next row, so they go first.
  template <class E>
  void transpose_out(const E* slab, E* rows) const {
    const int64_t width = width_;
    for (int64_t i = (width - 1) / 4 * 4; i >= 0; i -= 4) {
      Vec<E, kRows> classes[4];
      OC_UNROLL
      for (int k = 0; k < 4; ++k) classes[k] = load<Vec<E, kRows>>(slab + (i + k) * kRows);
      store_records(Pitched<E>{rows + i, static_cast<size_t>(width)}, classes);
    }
  }

  const RowArgs& args_;
  int width_, size_;
  T* staging_ = nullptr;
  int64_t first_ = 0;
  int rows_ = 0;
  bool owns_next_ = false;
};

}  // namespace oc::OC_TARGET
