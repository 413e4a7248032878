// The gradient of the default map for its scores, in one launch, for whole rows. Nothing is saved
// by the forward pass, so each row's group sorts it again. One of its threads then climbs it, with
// the CPU's code: batches that need this gradient are small, and wait for launches and not for
// that.
#include "core/entry.h"
#include "cuda/seen_row.cuh"
#include "cuda/walk.cuh"

namespace oc::cuda {
namespace {

template <class L, class T = typename L::Value>
struct Buffers : RowBuffers<L> {
  OC_INLINE Buffers(Arena& shared, RowShape shape, int segments)
      : RowBuffers<L>(shared, shape.threads, 1 << shape.group_bits),
        by_segment(shared.take<T>(shape.rows() * (segments + 1))),
        by_knot(shared.take<T>(shape.rows() * (segments + 1))) {}

  T *by_segment, *by_knot;
};

// The same row once x holds its logits by rank.
template <class L, class T = typename L::Value>
struct RankedRow : SeenRow<L> {
  OC_DEVICE T logit(int rank) const { return this->row.buffers.x[place(rank)]; }
  OC_DEVICE int place(int rank) const { return this->row.start + L::place(rank); }
};

// And as `climb` reads it, with the gradients by rank in the other buffer.
template <class L, class T = typename L::Value>
struct ClimbedRow {
  using Slopes = RankSlopes<T, RankedRow<L>>;

  // Keeping the knots would take more shared memory than the row does.
  struct Knots {
    OC_DEVICE typename Slopes::Knot operator[](int k) const { return slopes.knot(k); }

    const Slopes& slopes;
  };

  OC_DEVICE T logit(int rank) const { return ranked.logit(rank); }
  OC_DEVICE T grad(int rank) const { return grads[ranked.place(rank)]; }
  OC_DEVICE void set_grad(int rank, T value) const { grads[ranked.place(rank)] = value; }

  OC_DEVICE int start(int segment) const {
    if (segment == ranked.args.segments) return ranked.args.width - 1;
    int start = 0;
    OC_NO_UNROLL
    for (int k = 1; k <= segment; ++k) start = greater(start, knots.slopes.rank(k));
    return start;
  }

  const RankedRow<L>& ranked;
  Knots knots;
  T *grads, *by_segment, *by_knot;
};

template <class L, class T = typename L::Value>
__global__ void __launch_bounds__(kWideThreads, kRoomyBlocks)
    serve_backward_kernel(ServeRowsArgs args, RowArgs rows, RowShape shape) {
  constexpr int kCount = L::kCount;
  shape.narrow_to<L>();
  Arena shared(shared_memory);
  const Buffers<L> buffers(shared, shape, args.segments);
  const Patch patch = shape.patch(rows, int64_t{blockIdx.x} * shape.rows());
  const SharedRow<L> row(rows, buffers);
  const Reading<T> reading(args);

  L::fill(buffers.x, -kInfinity<T>);
  __syncthreads();  // the padding must not land on scores
  Staging<L>(rows, patch).read(rows.x, shape.dense.x, buffers.x);
  __syncthreads();  // x is staged
  row.sort(rows.x.dtype);
  L::fill(buffers.other, T{});
  __syncthreads();  // the order is whole, and the padding must not land on the gradient
  Staging<L>(rows, patch).read(rows.grad, shape.dense.grad, buffers.other);
  __syncthreads();  // the gradient is staged

  T scores[kCount], grads[kCount];
  row.logits(scores);
  row.gather(buffers.other, grads);
  bool spoils = false;
  OC_UNROLL
  for (int k = 0; k < kCount; ++k) {
    spoils |= k < row.width - row.first && spoils_row(reading.walked(scores[k]));
  }
  const bool spoiled = buffers.group.any(spoils);
  __syncthreads();  // both go back by rank, where neighbours have been reading by class
  L::store(buffers.x + row.own, [&](int k) { return reading.logit(scores[k]); });
  row.put_by_rank(buffers.other, grads);
  __syncthreads();  // the row's first thread sees all of it

  if (buffers.group.member() == 0) {
    const int own = (threadIdx.x >> shape.group_bits) * (args.segments + 1);
    const RankedRow<L> ranked{{args, row, nullptr}};
    const RankSlopes<T, RankedRow<L>> slopes(args, ranked);
    const ClimbedRow<L> climbed{
        ranked, {slopes}, buffers.other, buffers.by_segment + own, buffers.by_knot + own};
    climb<T>(slopes, args.segments, climbed);
  }
  __syncthreads();  // the gradients are whole, and nobody still reads x

  L::load(buffers.other + row.own, grads);
  if (args.probabilities) {
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) grads[k] = through_log_probability(scores[k], grads[k]);
  }
  overwrite_if(spoiled, grads, T{});
  row.unsort(grads);
  __syncthreads();  // the gradients are back by class
  Staging<L>(rows, patch).write(rows.out, shape.dense.out, buffers.x);
}

size_t run_backward(const ServeRowsArgs& args, const Launch& launch) {
  RowArgs rows = describe_rows(args);
  rows.grad = {args.grad, args.width * args.inner, args.inner, 1};
  return with_layout(rows, [&](auto layout) -> size_t {
    using L = decltype(layout);
    const RowShape shape(rows, L::kCount);
    launch_kernel(serve_backward_kernel<L>,
                  {ceil_div<int64_t>(rows.rows(), shape.rows()), shape.threads,
                   shared_bytes<Buffers<L>>(shape, args.segments)},
                  launch, args, rows, shape);
    return 0;
  });
}

// No fit makes more segments than a row has gaps, and a block has no room for many more.
size_t differentiates_rows(const ServedSize& size) {
  const int widest = size.dtype == DType::kFloat64 ? kRowTile<double> : kRowTile<float>;
  return !size.head && size.width <= widest && size.segments <= size.width;
}

}  // namespace

OC_KERNEL(serve_rows_backward, ServeRowsArgs, run_backward);
OC_QUESTION(differentiates_rows, ServedSize, differentiates_rows);

}  // namespace oc::cuda
