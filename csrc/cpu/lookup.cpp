// Maps every logit through a table, and the gradient of that. A task is a run of the flat tensor.
#include "core/entry.h"
#include "core/table.h"
#include "cpu/dense.h"
#include "cpu/records.h"
#include "cpu/runs.h"
#include "cpu/stream.h"

namespace oc::OC_TARGET {
namespace {

template <class T>
class Worker {
  using V = Vec<T>;
  using Pair = Vec<double, 2>;
  static constexpr int kStep = kLanes<T>;

 public:
  Worker(Arena& arena, const LookupArgs& args)
      : args_(args),
        table_(args),
        entries_(args.panels + 2),
        lines_(arena.take<Line>(entries_)),
        sums_(arena.take<Pair>(args.grad_table.data ? entries_ : 0)),
        places_(arena.take<Bits<T>>(kRun)),
        first_(arena.take<T>(2 * kRun)),
        second_(arena.take<T>(kRun + kStep)),
        third_(arena.take<T>(kRun + kStep)) {}

  void run(int64_t first_run, int64_t end_run) {
    // A line is an entry and the one after it, whose value is the cap.
    const int last = entries_ - 1;
    const T* const entries = args_.table.as<T>();
    Line* const lines = lines_;
    for (int i = 0; i < last; ++i) memcpy(lines + i, entries + 2 * i, sizeof(Line));
    lines[last] = {table_.value(last), table_.slope(last), table_.cap(last), 0};
    if (args_.grad_table.data) memset(sums_, 0, entries_ * sizeof(Pair));
    visit<T>(args_.x, [&](auto* x) {
      for (int64_t at = first_run * kRun; at < end_run * kRun; at += kRun) {
        const int count = static_cast<int>(lesser<int64_t>(kRun, args_.count() - at));
        args_.grad.data ? backward(x + at, at, count) : forward(x + at, at, count);
      }
    });
  }

  void add_sums(const Worker& other) {
    for (int i = 0; i < entries_; ++i) sums_[i] += other.sums_[i];
  }

  void write_sums() const {
    const double* const sums = reinterpret_cast<const double*>(sums_);
    T* const grad = args_.grad_table.as<T>();
    for (int i = 0, count = 2 * entries_; i < count; ++i) grad[i] = sums[i];
  }

 private:
  // An entry as one load fetches it.
  struct Line {
    T value, slope, cap, unused;
  };

  template <class E>
  static Stream next_run(const E* run) {
    return {reinterpret_cast<uintptr_t>(run) + kRun * sizeof(E), kStep * sizeof(E)};
  }

  OC_INLINE void load_lines(const Bits<T>* entries, V (&fields)[4]) const {
    load_records([=, lines = lines_](int lane) { return &lines[entries[lane]].value; }, fields);
  }

  // Replaces `count` logits by their images.
  void map(T* values, int count, Stream ahead = {}, Stream also = {}) const {
    const Table<T> table = table_;
    Bits<T>* const places = places_;
    for (int i = 0; i < count; i += kStep) {
      also.fetch();
      const Place<V> place = table.locate(load<V>(values + i));
      store(places + i, place.entry);
      store(values + i, place.offset);
    }
    for (int i = 0; i < count; i += kStep) {
      ahead.fetch();
      V fields[4];
      load_lines(places + i, fields);
      store(values + i, table.interpolate(fields[0], fields[1], fields[2], load<V>(values + i)));
    }
  }

  // Puts the image of each element's top in `images`. A row along the last axis is mapped once.
  void map_tops(int64_t at, int count, const T* tops, T* images) const {
    if (args_.inner > 1) {
      memcpy(images, tops, count * sizeof(T));
      return map(images, count);
    }
    const int64_t width = args_.width, first_row = at / width;
    const int rows = static_cast<int>((at + count - 1) / width - first_row) + 1;
    memcpy(third_, args_.top.as<T>() + first_row, rows * sizeof(T));
    map(third_, rows);
    spread_over_rows(width, at, count, third_, images);
  }

  template <class Stored>
  void forward(const Stored* x, int64_t at, int count) const {
    T *const tops = first_, *const top_images = second_, *const images = third_;
    T* const out = args_.out.as<T>() + at;
    spread_tops(args_, at, count, tops);
    map_tops(at, count, tops, top_images);
    for (int i = 0; i < count; i += kStep) store(images + i, load_some<T>(x + i, count - i));
    map(images, count, next_run(x), next_run(out));
    const T mask_level_image = table_(kMaskLevel<T>);
    for (int i = 0; i < count; i += kStep) {
      const V result = keep_top(load_some<T>(x + i, count - i), load<V>(images + i),
                                load<V>(tops + i), load<V>(top_images + i), mask_level_image);
      store_some(out + i, count - i, result);
    }
  }

  template <class Stored>
  void backward(const Stored* x, int64_t at, int count) const {
    const Table<T> table = table_;
    const T* const grad = args_.grad.as<T>() + at;
    T *const terms = first_, *const grads = second_;  // the terms of both sums lie side by side
    Bits<T>* const places = places_;
    for (int i = 0; i < count; i += kStep) {
      const V v = load_some<T>(x + i, count - i), given = load_some<T>(grad + i, count - i);
      const Place<V> place = table.locate(v);
      const V live = v > kMaskLevel<T> ? given : V{},
              moment = v > kMaskLevel<T> ? given * place.offset : V{};
      store(places + i, place.entry);
      store(grads + i, live);
      store(terms + 2 * i, shuffle<Zip<0>>(live, moment));
      store(terms + 2 * i + kStep, shuffle<Zip<1>>(live, moment));
    }
    Stored* const out = args_.out.data ? args_.out.as<Stored>() + at : nullptr;
    Pair* const sums = args_.grad_table.data ? sums_ : nullptr;
    Stream ahead = next_run(x), also = next_run(grad);
    for (int i = 0; i < count; i += kStep) {
      ahead.fetch();
      also.fetch();
      if (out) {
        V fields[4];
        load_lines(places + i, fields);
        store_some(out + i, count - i, load<V>(grads + i) * fields[1]);
      }
      if (!sums) continue;
      OC_UNROLL
      for (int j = i; j < i + kStep; ++j) sums[places[j]] += widen_pair(terms + 2 * j);
    }
  }

  const LookupArgs& args_;
  Table<T> table_;
  int entries_;
  Line* lines_;
  Pair* sums_;  // this worker's part of the table's gradient
  Bits<T>* places_;
  T *first_, *second_, *third_;
};

}  // namespace

size_t run_lookup(const LookupArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? share_runs<Worker<double>>(args, launch)
                                         : share_runs<Worker<float>>(args, launch);
}

OC_KERNEL(lookup, LookupArgs, run_lookup);

}  // namespace oc::OC_TARGET
