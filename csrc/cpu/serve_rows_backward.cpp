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
      through_map(sorted_.results);
      if (args_.probabilities) through_logarithm(sorted_.results);
      slabs_.scatter(sorted_.results, sorted_.order, by_class_, slabs_.ahead(rows_.out));
      if (any(spoiled)) slabs_.fill_rows(by_class_, kRows == 1 ? ~Bits<V>{} : spoiled, 0);
      slabs_.write(rows_.out, by_class_);
    }
  }

 private:
  // The sorted slab, as `climb` reads it.
  struct Climbed {
    OC_INLINE Rows logit(int rank) const { return load<Rows>(logits + rank * kRows); }
    OC_INLINE Rows grad(int rank) const { return load<Rows>(grads + rank * kRows); }
    OC_INLINE void set_grad(int rank, Rows value) const { store(grads + rank * kRows, value); }
    OC_INLINE int start(int k) const { return starts[k]; }

    T *logits, *grads;
    int* starts;
    typename Slopes::Knot* knots;
    Rows *by_segment, *by_knot;
  };

  void through_map(T* grads) {
    const Slopes slopes(args_, sorted_);
    const int segments = args_.segments;
    for (int k = 0; k <= segments; ++k) {
      knots_[k] = slopes.knot(k);
      starts_[k] = k ? greater(starts_[k - 1], slopes.rank(k)) : 0;
    }
    starts_[segments] = args_.width - 1;
    climb<Rows>(slopes, segments, Climbed{logits_, grads, starts_, knots_, by_segment_, by_knot_});
  }

  void through_logarithm(T* grads) const {
    for (int i = 0; i < slabs_.size(); i += kStep) {
      store(grads + i, through_log_probability(load<V>(sorted_.scores + i), load<V>(grads + i)));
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

size_t differentiates_rows(const ServedSize& size) { return !size.head; }

}  // namespace

OC_KERNEL(serve_rows_backward, ServeRowsArgs, run_backward);
OC_QUESTION(differentiates_rows, ServedSize, differentiates_rows);

}  // namespace oc::OC_TARGET
