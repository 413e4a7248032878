// The gradient of the default map for its scores, with whole rows and no correction. Nothing is
// saved by the forward pass, so this sorts again.
#include "core/entry.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/serving.h"
#include "cpu/slab.h"
#include "cpu/sort_row.h"

namespace oc::OC_TARGET {
namespace {

template <class L>
class Gradients {
  using T = typename L::T;
  using V = typename L::V;
  using Rows = typename SortedSlab<L>::Rows;
  using Slopes = RankSlopes<Rows, SortedSlab<L>>;
  static constexpr int kRows = L::kRows, kStep = kLanes<T>;

 public:
  Gradients(Arena& arena, const ServeRowsArgs& args)
      : args_(args),
        reading_(args),
        rows_(describe_rows(args)),
        slabs_(arena, rows_),
        sorter_(arena, args.width),
        sorted_(arena, args),
        by_class_(slabs_.template take<T>(arena)),
        logits_(slabs_.template take<T>(arena)),
        starts_(arena.take<int>(args.segments + 1)),
        knots_(arena.take<typename Slopes::Knot>(args.segments + 1)),
        by_segment_(arena.take<Rows>(args.segments)),
        by_knot_(arena.take<Rows>(args.segments + 1)) {}

  void run(int64_t first, int64_t end) {
    const View grad{args_.grad, args_.width * args_.inner, args_.inner, 1};
    for (int64_t slab = first; slab < end; ++slab) {
      slabs_.seek(slab, end);
      slabs_.read(rows_.x, by_class_);
      sorter_(by_class_, sorted_.scores, sorted_.order, slabs_.ahead(rows_.x));
      slabs_.pad_order(sorted_.order);
      slabs_.pad(sorted_.scores, T{});
      Bits<V> spoiled{};
      for (int i = 0; i < slabs_.size(); i += kStep) {
        const V score = load<V>(sorted_.scores + i);
        spoiled |= spoils_row(reading_.walked(score));
        store(logits_ + i, reading_.logit(score));
      }
      slabs_.read(grad, by_class_);
      slabs_.gather(by_class_, sorted_.order, sorted_.results, slabs_.ahead(grad));
      climb(sorted_.results);
      if (args_.probabilities) through_logarithm(sorted_.results);
      slabs_.scatter(sorted_.results, sorted_.order, by_class_, slabs_.ahead(rows_.out));
      if (any(spoiled)) slabs_.fill_rows(by_class_, kRows == 1 ? ~Bits<V>{} : spoiled, 0);
      slabs_.write(rows_.out, by_class_);
    }
  }

 private:
  // Turns the results' gradients into the logits', by rank and in place.
  void climb(T* grads) {
    const Slopes slopes(args_, sorted_);
    const int segments = args_.segments;
    for (int k = 0; k <= segments; ++k) {
      knots_[k] = slopes.knot(k);
      starts_[k] = k ? greater(starts_[k - 1], slopes.rank(k)) : 0;
    }
    starts_[segments] = args_.width - 1;
    const auto logit = [&](int rank) { return load<Rows>(logits_ + rank * kRows); };

    // A gap lowers every result under it.
    Rows under{}, last_pull{};
    for (int k = segments - 1; k >= 0; --k) {
      const Rows slope = slopes.slope(k, knots_[k], knots_[k + 1]);
      Rows by_log_slope{};
      for (int rank = starts_[k + 1]; rank > starts_[k]; --rank) {
        const auto masked = is_masked(logit(rank));
        under += masked ? Rows{} : load<Rows>(grads + rank * kRows);
        const Rows pull = under * slope;
        const Rows gap = lesser(logit(rank - 1) - logit(rank), splat<Rows>(kLargest<T>));
        by_log_slope -= masked ? Rows{} : pull * gap;
        store(grads + rank * kRows, pull - last_pull);
        last_pull = pull;
      }
      by_segment_[k] = by_log_slope;
    }

    // A depth is the top less a knot's logit. A masked knot has the depth of the one above.
    slopes.pull_back(knots_, by_segment_, by_knot_);
    Rows top = -last_pull, carried{};
    for (int k = segments; k >= 0; --k) {
      const int rank = slopes.rank(k);
      const Rows pull = carried + by_knot_[k];
      carried = is_masked(logit(rank)) ? pull : Rows{};
      if (!rank) continue;
      store(grads + rank * kRows, load<Rows>(grads + rank * kRows) - (pull - carried));
      top += pull - carried;
    }
    store(grads, top);
  }

  void through_logarithm(T* grads) const {
    for (int i = 0; i < slabs_.size(); i += kStep) {
      const V p = load<V>(sorted_.scores + i);
      store(grads + i, p >= kLeastProbability<T> ? load<V>(grads + i) / p : V{});
    }
  }

  const ServeRowsArgs& args_;
  const Reading<T> reading_;
  const RowArgs rows_;
  Slabs<L> slabs_;
  Sorter<L> sorter_;
  SortedSlab<L> sorted_;
  T *by_class_, *logits_;
  int* starts_;  // the first rank of each segment
  typename Slopes::Knot* knots_;
  Rows *by_segment_, *by_knot_;
};

template <class L>
size_t run(const ServeRowsArgs& args, const Launch& launch) {
  const int64_t rows = args.outer * args.inner, elements = rows * args.width;
  const Workers<Gradients<L>, ServeRowsArgs> workers(args, launch,
                                                     ceil_div<int64_t>(rows, L::kRows), elements);
  if (workers.lacks_scratch()) return workers.scratch_bytes();
  expect_writes(args.out.data, elements * element_size(args.out.dtype));
  workers.run();
  return workers.scratch_bytes();
}

template <class T>
size_t choose_design(const ServeRowsArgs& args, const Launch& launch) {
  return takes_tiles(args) ? run<Tile<T>>(args, launch) : run<Row<T>>(args, launch);
}

size_t run_backward(const ServeRowsArgs& args, const Launch& launch) {
  return args.grad.dtype == DType::kFloat64 ? choose_design<double>(args, launch)
                                            : choose_design<float>(args, launch);
}

}  // namespace

OC_KERNEL(serve_rows_backward, ServeRowsArgs, run_backward);

}  // namespace oc::OC_TARGET
