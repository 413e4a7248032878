// The row kernels, put together from the sort, the walk and the slab moves.
#include "core/entry.h"
#include "cpu/module.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/short_rows.h"
#include "cpu/slab.h"
#include "cpu/sort_row.h"
#include "cpu/walk.h"

namespace oc::OC_TARGET {
namespace {

// One thread's buffers, and the steps that it takes for each slab.
template <class L>
class Worker {
  using T = typename L::T;
  static constexpr int kRows = L::kRows;

 public:
  Worker(Arena& arena, const RowArgs& args)
      : args_(args),
        slabs_(arena, args),
        sorter_(arena, args.sorts() ? args.width : 1),
        by_class_(slabs_.template take<T>(arena, args.grad.data ? 2 : 1)),
        y_(slabs_.template take<T>(arena)),
        order_(slabs_.template take<int32_t>(arena)) {
    if (!args.m.data) return;
    m_ = slabs_.template take<T>(arena);
    by_rank_ = slabs_.template take<T>(arena);
    if (args.sums_grad_m()) sums_ = arena.take<double>(slabs_.size());
  }

  void run(int64_t first, int64_t end) {
    if (sums_) memset(sums_, 0, slabs_.size() * sizeof(double));
    const ShortCut short_cut = kRows > 1 ? find_short_cut(args_) : nullptr;
    for (int64_t slab = first; slab < end; ++slab) {
      slabs_.seek(slab, end);
      if (short_cut && slabs_.owns_next() && short_cut(args_, slab * kRows)) continue;
      if (m_ && (slab == first || !args_.shared_m)) read_m();
      if (args_.kernel == RowKernel::kSort) {
        sort();
        slabs_.write(args_.out, y_);
        write_order();
      } else if (args_.kernel == RowKernel::kSortBackward) {
        slabs_.read(args_.grad, y_);
        read_order();
        unsort(y_, Lanes{});
      } else {
        args_.grad.data ? backward() : forward();
      }
    }
  }

  void add_sums(const Worker& other) {
    for (int i = 0; i < slabs_.size(); ++i) sums_[i] += other.sums_[i];
  }

  void write_sums() const {
    visit<T>(args_.grad_m, [&](auto* grad_m) {
      for (int position = 0; position < args_.width; ++position) {
        double sum = 0;
        for (int lane = 0; lane < kRows; ++lane) sum += sums_[position * kRows + lane];
        put(grad_m + m_index_at(args_.formula, args_.width, position), sum);
      }
    });
  }

 private:
  using Lanes = Bits<Vec<T>>;

  void sort() {
    slabs_.read(args_.x, by_class_);
    sorter_(by_class_, y_, order_, slabs_.ahead(args_.m));
    slabs_.pad(y_, -kInfinity<T>);
    slabs_.pad_order(order_);
  }

  void write_order() {
    if (args_.narrow_order()) return slabs_.template transfer_saved_order<true>(order_);
    slabs_.write(args_.order, order_);
  }

  void read_order() {
    if (args_.narrow_order()) return slabs_.template transfer_saved_order<false>(order_);
    slabs_.read(args_.order, order_);
    slabs_.bound_order(order_, y_);
  }

  // For the top anchor, walk order is m with its last entry moved to the front.
  void read_m() {
    if (args_.formula.bottom) {
      slabs_.read(args_.m, m_);
      slabs_.reverse(m_);
    } else {
      slabs_.read(args_.m, m_ + kRows);
      T* const offset = m_ + args_.width * kRows;
      memcpy(m_, offset, kRows * sizeof(T));
      if (kRows == 1) *offset = 0;  // it is padding now
    }
  }

  void write_grad_m(T* grad_m) {
    if (sums_) {
      for (int i = 0, size = slabs_.size(); i < size; ++i) sums_[i] += grad_m[i];
    } else if (args_.formula.bottom) {
      slabs_.reverse(grad_m);
      slabs_.write(args_.grad_m, grad_m);
    } else {
      memcpy(grad_m + args_.width * kRows, grad_m, kRows * sizeof(T));
      slabs_.write(args_.grad_m, grad_m + kRows);
    }
  }

  void to_walk_order() {
    if (args_.formula.bottom) {
      slabs_.reverse(y_);
      slabs_.reverse(order_);
    }
  }

  void write_out(T* slab, Lanes spoiled) {
    if (any(spoiled)) slabs_.fill_rows(slab, spoiled, kNaN<T>);
    slabs_.write(args_.out, slab);
  }

  void unsort(const T* by_rank, Lanes spoiled) {
    // An order from outside may leave classes out, and they must not show stale scratch.
    if (!args_.fused() && !args_.narrow_order()) slabs_.fill(by_class_, kNaN<T>);
    slabs_.scatter(by_rank, order_, by_class_, slabs_.ahead(args_.out));
    write_out(by_class_, spoiled);
  }

  void read_sorted() {
    slabs_.read(args_.x, args_.fused() ? by_class_ : y_, -kInfinity<T>);
    read_order();
    if (args_.fused()) slabs_.gather(by_class_, order_, y_, slabs_.ahead(args_.grad));
  }

  void forward() {
    args_.sorts() ? sort() : read_sorted();
    if (args_.sorts() && args_.order.data) write_order();
    to_walk_order();
    const Formula f = args_.formula;
    T* const walked = f.module ? by_rank_ : y_;
    if (f.module) before_walk<L>(f, slabs_.size(), y_, walked, m_);
    const Lanes spoiled = walk_forward<L>(f, slabs_.size(), walked, m_, slabs_.ahead(args_.x));
    if (f.module) after_walk<L>(f, slabs_.size(), y_, walked);
    unsort(walked, spoiled);
  }

  void backward() {
    if (args_.fused()) {
      slabs_.read(args_.x, y_, -kInfinity<T>);
      slabs_.read(args_.grad, by_rank_);
      read_order();
      if (args_.formula.bottom) slabs_.reverse(order_);
      slabs_.gather_two(y_, by_rank_, order_, by_class_, slabs_.ahead(args_.grad),
                        slabs_.ahead(args_.grad_m));
    } else {
      read_sorted();
      to_walk_order();
      slabs_.read(args_.grad, by_class_);
      slabs_.gather(by_class_, order_, by_rank_, slabs_.ahead(args_.grad_m));
    }

    const Formula f = args_.formula;
    T* const grad_m = by_class_;
    if (f.module) before_walk<L>(f, slabs_.size(), y_, y_, m_);
    const Lanes spoiled = walk_backward<L>(f, slabs_.size(), y_, m_, by_rank_, grad_m,
                                           slabs_.ahead(args_.x), slabs_.ahead(args_.m));
    if (f.module) after_walk_backward<L>(f, by_rank_, grad_m);
    if (args_.grad_m.data) {
      if (any(spoiled)) slabs_.fill_rows(grad_m, spoiled, 0);
      write_grad_m(grad_m);
    }
    if (!args_.out.data) return;
    if (args_.fused()) return unsort(by_rank_, spoiled);
    if (args_.formula.bottom) slabs_.reverse(by_rank_);
    write_out(by_rank_, spoiled);
  }

  const RowArgs& args_;
  Slabs<L> slabs_;
  Sorter<L> sorter_;
  T *by_class_, *y_;
  int32_t* order_;
  T *m_ = nullptr, *by_rank_ = nullptr;
  double* sums_ = nullptr;  // this worker's part of a shared m's gradient
};

template <class L>
size_t run(const RowArgs& args, const Launch& launch) {
  const int64_t elements = args.rows() * args.width;
  const Workers<Worker<L>, RowArgs> workers(args, launch, ceil_div<int64_t>(args.rows(), L::kRows),
                                            elements);
  if (workers.lacks_scratch()) return workers.scratch_bytes();
  expect_writes(args.out.data, elements * element_size(args.out.dtype));
  if (args.sorts()) expect_writes(args.order.data, elements * element_size(args.order.dtype));
  if (!args.shared_m) expect_writes(args.grad_m.data, elements * element_size(args.grad_m.dtype));
  workers.run_and_sum(args.sums_grad_m());
  return workers.scratch_bytes();
}

template <class T>
size_t choose_layout(const RowArgs& args, const Launch& launch) {
  const bool tile = args.width <= (args.classes_last ? kTileWidth : kStridedTileWidth);
  return tile ? run<Tile<T>>(args, launch) : run<Row<T>>(args, launch);
}

}  // namespace

size_t run_rows(const RowArgs& args, const Launch& launch) {
  return args.is_double() ? choose_layout<double>(args, launch)
                          : choose_layout<float>(args, launch);
}

OC_KERNEL(rows, RowArgs, run_rows);

}  // namespace oc::OC_TARGET
