// Temperature scaling in weak order, and its gradient. A task is a run of the flat tensor, or on
// the way forward a row, if that is long enough to find its own top in vectors.
#include "core/entry.h"
#include "core/table.h"
#include "cpu/dense.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/runs.h"

namespace oc::OC_TARGET {
namespace {

template <class T>
class Worker {
  using V = Vec<T>;
  static constexpr int kStep = kLanes<T>;

 public:
  Worker(Arena& arena, const LookupArgs& args)
      : args_(args),
        line_(args),
        moment_(arena.take<double>(1)),
        tops_(arena.take<T>(kRun + kStep)) {}

  void run(int64_t first_run, int64_t end_run) {
    *moment_ = 0;
    visit<T>(args_.x, [&](auto* x) {
      for (int64_t at = first_run * kRun; at < end_run * kRun; at += kRun) {
        const int count = static_cast<int>(lesser<int64_t>(kRun, args_.count() - at));
        args_.grad.data ? backward(x + at, at, count) : forward(x + at, at, count);
      }
    });
  }

  void add_sums(const Worker& other) { *moment_ += *other.moment_; }
  void write_sums() const { *args_.grad_table.as<T>() = line_.grad_log(*moment_); }

 private:
  template <class Stored>
  void forward(const Stored* x, int64_t at, int count) const {
    const Line<T> line = line_;
    const T mask_level_image = line(kMaskLevel<T>);
    T* const tops = tops_;
    T* const out = args_.out.as<T>() + at;
    spread_tops(args_, at, count, tops);
    for (int i = 0; i < count; i += kStep) {
      const V v = load_some<T>(x + i, count - i), top = load<V>(tops + i);
      store_some(out + i, count - i, keep_top(v, line(v), top, line(top), mask_level_image));
    }
  }

  template <class Stored>
  void backward(const Stored* x, int64_t at, int count) const {
    const T slope = line_.slope_at(0);
    const T* const grad = args_.grad.as<T>() + at;
    Stored* const out = args_.out.data ? args_.out.as<Stored>() + at : nullptr;
    V moments{};
    for (int i = 0; i < count; i += kStep) {
      const V v = load_some<T>(x + i, count - i), given = load_some<T>(grad + i, count - i);
      moments += v > kMaskLevel<T> ? given * v : V{};
      if (out) store_some(out + i, count - i, v > kMaskLevel<T> ? given * slope : V{});
    }
    for (int lane = 0; lane < kStep; ++lane) *moment_ += moments[lane];
  }

  const LookupArgs& args_;
  Line<T> line_;
  double* moment_;  // this worker's sum of logits times their results' gradients
  T* tops_;
};

template <class T, class Stored>
void temper_row(Line<T> line, const Stored* x, int width, T* out) {
  using V = Vec<T>;
  // The last vector overlaps the one before.
  const auto each_vector = [&](auto work) OC_INLINED {
    for (int i = 0; i + kLanes<T> < width; i += kLanes<T>) work(i, load_some<T>(x + i, kLanes<T>));
    work(width - kLanes<T>, load_some<T>(x + width - kLanes<T>, kLanes<T>));
  };
  V highest = splat<V>(-kInfinity<T>);
  Bits<V> has_nan{};
  each_vector([&](int, V v) OC_INLINED {
    highest = Max{}(v, highest);
    has_nan |= v != v;
  });
  const V top = splat<V>(any(has_nan) ? kNaN<T> : reduce(highest, Max{})[0]), top_image = line(top);
  const T mask_level_image = line(kMaskLevel<T>);
  each_vector([&](int i, V v) OC_INLINED {
    store(out + i, keep_top(v, line(v), top, top_image, mask_level_image));
  });
}

template <class T>
void temper_rows(const LookupArgs& args, const Launch& launch) {
  const Line<T> line(args);
  const int workers = count_workers(launch, args.outer, args.count() / kLightWork);
  expect_writes(args.out.data, args.count() * sizeof(T));
  share_out(workers, args.outer, Shares::kHelped, [&](int, int64_t first, int64_t end) {
    visit<T>(args.x, [&](auto* x) {
      for (int64_t at = first * args.width; at < end * args.width; at += args.width) {
        temper_row(line, x + at, args.width, args.out.as<T>() + at);
      }
    });
  });
}

// A question: whether rows along the last axis need no `top`.
size_t finds_tops(const LookupArgs& args) { return args.width >= kLanes<float>; }

template <class T>
size_t run(const LookupArgs& args, const Launch& launch) {
  if (!args.grad.data && !args.top.data) {
    temper_rows<T>(args, launch);
    return 0;
  }
  return share_runs<Worker<T>>(args, launch);
}

size_t run_temper(const LookupArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

}  // namespace

OC_KERNEL(temper, LookupArgs, run_temper);
OC_QUESTION(temper_finds_tops, LookupArgs, finds_tops);

}  // namespace oc::OC_TARGET
