// The default calibrator of three or more classes, from scores to logits or probabilities.
#include "core/entry.h"
#include "core/steps.h"
#include "cpu/correction.h"
#include "cpu/dense.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/serving.h"
#include "cpu/slab.h"
#include "cpu/sort_row.h"

namespace oc::OC_TARGET {
namespace {

template <class L>
class WholeRows {
  using T = typename L::T;

 public:
  WholeRows(Arena& arena, const ServeRowsArgs& args)
      : args_(args),
        rows_(describe_rows(args)),
        slabs_(arena, rows_),
        sorter_(arena, args.width),
        sorted_(arena, args),
        corrector_(arena, args),
        by_class_(slabs_.template take<T>(arena)) {}

  void run(int64_t first, int64_t end) {
    for (int64_t slab = first; slab < end; ++slab) {
      slabs_.seek(slab, end);
      slabs_.read(rows_.x, by_class_);
      sorter_(by_class_, sorted_.scores, sorted_.order, slabs_.ahead(rows_.x));
      slabs_.pad_order(sorted_.order);
      const auto spoiled = sorted_.walk(slabs_.ahead(rows_.out));
      args_.ends_in_softmax() ? sorted_.softmax() : sorted_.sink_masks(sorted_.lift_top());
      slabs_.scatter(sorted_.results, sorted_.order, by_class_, {});
      if (args_.corrects()) corrector_(by_class_);
      if (any(spoiled)) slabs_.fill_rows(by_class_, spoiled, kNaN<T>);
      slabs_.write(rows_.out, by_class_);
    }
  }

 private:
  const ServeRowsArgs& args_;
  const RowArgs rows_;
  Slabs<L> slabs_;
  Sorter<L> sorter_;
  SortedSlab<L> sorted_;
  Corrector<L> corrector_;
  T* by_class_;
};

// Finishes one row before the next, so that its passes after the first are in cache.
template <class T>
class Heads {
  using V = Vec<T>;
  static constexpr int kStep = kLanes<T>;
  // Short sums in each lane are carried on in float64.
  static constexpr int kStretch = 64 * kStep;

 public:
  Heads(Arena& arena, const ServeRowsArgs& args)
      : args_(args),
        reading_(args),
        head_(arena, args),
        corrector_(arena, args),
        width_(args.width) {
    top_ = {1, args.width, args.head, args.x, {arena.take<int64_t>(args.head), DType::kInt64}};
    alone_ = {1, 0, nullptr, nullptr, 0};
    // Without any scratch it only measures.
    alone_.scratch_bytes = run_top(top_, alone_);
    alone_.scratch = arena.take<char>(alone_.scratch_bytes);
  }

  void run(int64_t first, int64_t end) {
    visit<T>(args_.x, [&](auto* x) {
      for (int64_t row = first; row < end; ++row) {
        serve(x + row * width_, args_.out.template as<T>() + row * width_);
      }
    });
  }

 private:
  template <class Stored>
  void serve(Stored* x, T* out) {
    top_.x.data = x;
    run_top(top_, alone_);
    const int last = args_.head - 1;
    for (int rank = 0; rank <= last; ++rank) {
      head_.order[rank] = top_.indices.as<int64_t>()[rank];
      head_.scores[rank] = convert<T>(x[head_.order[rank]]);
    }
    bool spoiled = any(head_.walk());
    V lowest = head_.lift_top();
    const T edge = head_.scores[last];
    const ServedTail<T> tail{edge, reading_.logit(edge), head_.results[last], head_.last_slope()};
    V least = splat<V>(edge);
    const auto each = [&](int first, int end, auto change) OC_INLINED {
      for (int i = first; i < end; i += kStep) {
        const V score = load_some<T>(x + i, width_ - i, edge);
        least = Min{}(score, least);
        store_some(out + i, width_ - i, change(score, tail.result(reading_, score)));
      }
    };

    if (args_.ends_in_softmax()) {
      // The head's classes count as its edge at first.
      const T highest = head_.results[0], at_edge = exp_negative(tail.base - highest);
      double sum = -double{at_edge} * (args_.head + (kStep - width_ % kStep) % kStep);
      for (int first = 0; first < width_; first += kStretch) {
        V sums{};
        each(first, lesser(first + kStretch, width_), [&](V, V result) OC_INLINED {
          const V mass = exp_negative(result - highest);
          sums += mass;
          return mass;
        });
        sum += reduce(sums, Plus{})[0];
      }
      for (int rank = 0; rank <= last; ++rank) {
        sum += out[head_.order[rank]] = exp_negative(head_.results[rank] - highest);
      }
      const T share = 1 / sum;
      _Pragma("omp simd") for (int i = 0; i < width_; ++i) out[i] *= share;
    } else {
      each(0, width_, [&](V score, V result) OC_INLINED {
        lowest = reading_.masks(score) ? lowest : Min{}(result, lowest);
        return result;
      });
      if (any(reading_.masks(least))) {
        lowest = reduce(lowest, Min{});
        head_.sink_masks(lowest);
        each(0, width_,
             [&](V score, V result) OC_INLINED { return reading_.sunk(score, result, lowest); });
      }
      for (int rank = 0; rank <= last; ++rank) out[head_.order[rank]] = head_.results[rank];
    }
    if (args_.corrects()) corrector_(out);
    spoiled |= any(spoils_row(reading_.walked(least)));
    for (int i = 0; spoiled && i < width_; ++i) out[i] = kNaN<T>;
  }

  const ServeRowsArgs& args_;
  const Reading<T> reading_;
  SortedSlab<Row<T>> head_;
  Corrector<Row<T>> corrector_;
  int width_;
  TopArgs top_;
  Launch alone_;
};

template <class Worker>
size_t run(const ServeRowsArgs& args, const Launch& launch, int rows_a_task, int lightness = 1) {
  const int64_t rows = args.outer * args.inner, elements = rows * args.width;
  const Workers<Worker, ServeRowsArgs> workers(args, launch, ceil_div<int64_t>(rows, rows_a_task),
                                               elements / lightness);
  if (workers.lacks_scratch()) return workers.scratch_bytes();
  expect_writes(args.out.data, elements * element_size(args.out.dtype));
  workers.run();
  return workers.scratch_bytes();
}

template <class T>
size_t choose_design(const ServeRowsArgs& args, const Launch& launch) {
  if (args.head) return run<Heads<T>>(args, launch, 1, kLightWork);
  return takes_tiles(args) ? run<WholeRows<Tile<T>>>(args, launch, kLanes<T>)
                           : run<WholeRows<Row<T>>>(args, launch, 1);
}

size_t run_serve_rows(const ServeRowsArgs& args, const Launch& launch) {
  return args.out.dtype == DType::kFloat64 ? choose_design<double>(args, launch)
                                           : choose_design<float>(args, launch);
}

size_t serves_rows(const ServedSize&) { return true; }

}  // namespace

OC_KERNEL(serve_rows, ServeRowsArgs, run_serve_rows);
OC_QUESTION(serves_rows, ServedSize, serves_rows);

}  // namespace oc::OC_TARGET
