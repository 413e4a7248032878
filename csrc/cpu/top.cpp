// The k largest logits of each row, in one pass.
//
// The pass keeps only each block's maximum. The k-th largest of those is a bar that the whole head
// reaches and little else does, so about k blocks are read again, from cache.
#include <algorithm>

#include "core/arena.h"
#include "core/entry.h"
#include "core/keys.h"
#include "cpu/dense.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {
namespace {

template <class T>
struct Entry {
  Bits<T> key;
  int index;

  bool operator<(Entry other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

template <class T>
class Selector {
  using V = Vec<T>;
  static constexpr int kStep = kLanes<T>;

 public:
  Selector(Arena& arena, const TopArgs& args)
      : args_(args),
        width_(args.width),
        k_(args.k),
        block_(greater(1, lesser(kTopBlock, width_ / (4 * k_)) / kStep) * kStep),
        blocks_(ceil_div(width_, block_)),
        maxima_(arena.take<Entry<T>>(blocks_)),
        chosen_(arena.take<Entry<T>>(k_ * block_)) {}

  void run(int64_t first, int64_t end) {
    visit<T>(args_.x, [&](auto* x) {
      for (int64_t row = first; row < end; ++row)
        select(x + row * width_, args_.indices.as<int64_t>() + row * k_);
    });
  }

 private:
  template <class Stored>
  void select(const Stored* x, int64_t* indices) {
    for (int b = 0; b < blocks_; ++b) maxima_[b] = {sort_key(maximum(x, b * block_)), b};

    // A block outside the best k has k logits before each of its own, ties included.
    const int kept = lesser(k_, blocks_);
    std::nth_element(maxima_, maxima_ + kept - 1, maxima_ + blocks_);
    const Bits<T> bar = kept == k_ ? maxima_[kept - 1].key : kLargest<Bits<T>>;
    Entry<T>* end = chosen_;
    for (int b = 0; b < kept; ++b) end = collect(x, maxima_[b].index * block_, bar, end);

    std::nth_element(chosen_, chosen_ + k_ - 1, end);
    std::sort(chosen_, chosen_ + k_);
    for (int rank = 0; rank < k_; ++rank) indices[rank] = chosen_[rank].index;
  }

  template <class Stored>
  T maximum(const Stored* x, int first) const {
    V high = splat<V>(-kInfinity<T>);
    Bits<V> has_nan{};
    for (int i = first, end = lesser(first + block_, width_); i < end; i += kStep) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(x + i) + 4096));
      const V v = load_some<T>(x + i, end - i, -kInfinity<T>);
      high = Max{}(v, high);
      has_nan |= v != v;
    }
    return any(has_nan) ? kNaN<T> : reduce(high, Max{})[0];
  }

  template <class Stored>
  Entry<T>* collect(const Stored* x, int first, Bits<T> bar, Entry<T>* to) const {
    for (int i = first, end = lesser(first + block_, width_); i < end; i += kStep) {
      const Bits<V> keys = sort_key(load_some<T>(x + i, end - i));
      if (!any(keys <= bar)) continue;
      for (int lane = 0; lane < lesser(kStep, end - i); ++lane) {
        *to = {keys[lane], i + lane};
        to += keys[lane] <= bar;
      }
    }
    return to;
  }

  const TopArgs& args_;
  int width_, k_, block_, blocks_;
  Entry<T>*maxima_, *chosen_;
};

template <class T>
size_t run(const TopArgs& args, const Launch& launch) {
  const Workers<Selector<T>, TopArgs> workers(args, launch, args.rows,
                                              args.rows * args.width / kLightWork);
  if (workers.lacks_scratch()) return workers.scratch_bytes();
  workers.run();
  return workers.scratch_bytes();
}

}  // namespace

size_t run_top(const TopArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

OC_KERNEL(top, TopArgs, run_top);

}  // namespace oc::OC_TARGET
