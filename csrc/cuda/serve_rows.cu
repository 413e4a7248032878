// The default calibrator of three or more classes. One launch sorts whole rows, finds their slopes,
// walks them, and ends with the masks or the softmax. With a head, the same kernel takes the heads
// that top.cu has chosen, and serve_tails.cu writes the rows.
#include "core/entry.h"
#include "core/steps.h"
#include "cuda/rows.cuh"
#include "cuda/seen_row.cuh"
#include "cuda/serving.cuh"
#include "cuda/top.cuh"
#include "cuda/walk.cuh"

namespace oc::cuda {
namespace {

// A sorted row of scores, as the walk reads it.
template <class L, class T = typename L::Value>
struct WalkedRow : SharedRow<L> {
  OC_DEVICE T logit(int rank) const { return reading.walked(SharedRow<L>::logit(rank)); }

  // A probability of -inf spoils its row, and the padding must not.
  OC_DEVICE void logits(T* y) const {
    SharedRow<L>::logits(y);
    OC_UNROLL
    for (int k = 0; k < L::kCount; ++k) {
      if (k < this->width - this->first) y[k] = reading.walked(y[k]);
    }
  }

  Reading<T> reading;
};

// The group shares out the segments, and puts each one's slope at the rank where it starts. Knots
// from a file may fall, and then a segment has no ranks.
template <class L, class T>
OC_DEVICE void mark_segments(const SeenRow<L, T>& seen, const RowGroup& group, T* by_rank) {
  const int segments = seen.args.segments, each = ceil_div(segments, group.size());
  const int first = group.member() * each, end = lesser(first + each, segments);
  if (first >= end) return;
  const RankSlopes<T, SeenRow<L, T>> slopes(seen.args, seen);
  int start = 0;
  OC_NO_UNROLL
  for (int k = 1; k <= first; ++k) start = greater(start, slopes.rank(k));
  auto upper = slopes.knot(first);
  OC_NO_UNROLL
  for (int k = first; k < end; ++k) {
    const auto lower = slopes.knot(k + 1);
    const int next = k + 1 < segments ? greater(start, slopes.rank(k + 1)) : kMaxWidth;
    if (next > start) by_rank[L::place(start)] = slopes.slope(k, upper, lower);
    start = next, upper = lower;
  }
}

struct LastNumber {
  template <class T>
  OC_INLINE T operator()(T earlier, T later) const {
    return later != later ? earlier : later;
  }
};

// Turns the marks, which have NaN between them, into the walk's m. Returns the last rank's slope,
// which is that of a head's tail, in the thread that owns it.
template <class L, class T = typename L::Value>
OC_DEVICE T spread_slopes(const ServeRowsArgs& args, const SharedRow<L>& row) {
  T m[L::kCount], slope = kNaN<T>;
  row.slopes(m);
  OC_UNROLL
  for (int k = 0; k < L::kCount; ++k) slope = LastNumber{}(slope, m[k]);
  slope = row.buffers.group.template scan<Direction::kForward>(slope, LastNumber{}, kNaN<T>);
  OC_UNROLL
  for (int k = 0; k < L::kCount; ++k) m[k] = slope = LastNumber{}(slope, m[k]);
  row.put_by_rank(row.buffers.other, m);

  T* const own = row.buffers.other + row.own;
  const int last = row.width - 1 - row.first;
  if (0 <= last && last < L::kCount) own[last] = -kMargin<T>;
  if (args.probabilities && last > 0) {
    const Reading<T> reading(args);
    T upper = row.logit(row.first), upper_logit = reading.logit(upper);
    OC_NO_UNROLL
    for (int k = 0; k < lesser(last, L::kCount); ++k) {
      const T lower = row.logit(row.first + k + 1), lower_logit = reading.logit(lower);
      own[k] = reading.secant(own[k], upper_logit - lower_logit,
                              reading.walked(upper) - reading.walked(lower));
      upper = lower, upper_logit = lower_logit;
    }
  }
  return slope;
}

template <class L, class T = typename L::Value>
OC_DEVICE void gather_head(const ServeRowsArgs& args, const SharedRow<L>& row, int64_t number,
                           const int64_t* classes) {
  visit<T>(args.x, [&](auto* x) {
    for (int rank = row.buffers.group.member(); rank < args.head;
         rank += row.buffers.group.size()) {
      row.buffers.x[row.start + L::place(rank)] =
          convert<T>(x[number * args.width + classes[rank]]);
    }
  });
}

// `rows` describes what is sorted: whole rows, or heads, which are so already.
template <class L, class T = typename L::Value>
__global__ void __launch_bounds__(kWideThreads, kIsBlackwell ? kRoomyBlocks : kResidentBlocks<T>)
    serve_kernel(ServeRowsArgs args, RowArgs rows, RowShape shape, Heads<T> heads) {
  constexpr int kCount = L::kCount;
  shape.narrow_to<L>();
  Arena shared(shared_memory);
  const RowBuffers<L> buffers(shared, shape.threads, 1 << shape.group_bits);
  const RowGroup& group = buffers.group;
  const Patch patch = shape.patch(rows, int64_t{blockIdx.x} * shape.rows());
  const SharedRow<L> row(rows, buffers);
  const Reading<T> reading(args);
  // Groups past the last head repeat it.
  const int in_block = threadIdx.x >> shape.group_bits;
  const int64_t number = patch.first_row + lesser(in_block, patch.rows - 1);
  const int64_t* const head = args.head ? heads.classes + number * args.head : nullptr;

  L::fill(buffers.x, -kInfinity<T>);
  __syncthreads();  // the padding must not land on scores
  if (args.head) {
    gather_head(args, row, number, head);
  } else {
    Staging<L>(rows, patch).read(rows.x, shape.dense.x, buffers.x);
    __syncthreads();  // x is staged
    row.sort(rows.x.dtype);
  }
  L::fill(buffers.other, kNaN<T>);
  __syncthreads();  // the order is whole, and the NaNs must not land on marks
  mark_segments(SeenRow<L>{args, row, head}, group, buffers.other + row.start);
  __syncthreads();  // every segment is marked
  const T last_slope = spread_slopes(args, row);
  __syncthreads();  // m is whole

  T results[kCount], scores[kCount];
  descend(group, WalkedRow<L>{row, reading}, Formula{}, results);
  const bool spoiled = results[0] != results[0];
  const T top = row.logit(0), highest = reading.result(top, top, T{});
  row.logits(scores);
  T own = 0, total;  // see HeadSummary
  OC_UNROLL
  for (int k = 0; k < kCount; ++k) results[k] = reading.result(scores[k], top, results[k]);
  if (args.head && in_block < patch.rows) {
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (k < args.head - row.first) heads.results[number * args.head + row.first + k] = results[k];
    }
  }
  if (args.as_probabilities) {
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) own += results[k] = exp_negative(results[k] - highest);
    group.scan<Direction::kForward>(own, Plus{}, T{}, &total);
    const T share = 1 / total;
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) results[k] *= share;
  } else {
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) own = reading.masks(scores[k]) ? own : lesser(results[k], own);
    group.scan<Direction::kForward>(own, Min{}, T{}, &total);
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) results[k] = reading.sunk(scores[k], results[k], total);
  }

  if (args.head) {
    const int last = args.head - 1;
    if (in_block >= patch.rows || last < row.first || last >= row.first + kCount) return;
    const T edge = row.logit(last), base = heads.results[number * args.head + last];
    if (args.as_probabilities) total -= args.head * exp_negative(base - highest);
    heads.summaries[number] = {
        {edge, reading.logit(edge), base, last_slope}, highest, spoiled ? kNaN<T> : total};
    return;
  }
  overwrite_if(spoiled, results, kNaN<T>);
  __syncthreads();  // the results replace x, which neighbours have been reading
  row.unsort(results);
  __syncthreads();  // the results are whole
  Staging<L>(rows, patch).write(rows.out, shape.dense.out, buffers.x);
}

template <class L, class T = typename L::Value>
size_t run(const ServeRowsArgs& args, const RowArgs& rows, const Launch& launch) {
  Arena arena(launch.scratch);
  const int64_t count = args.head ? args.outer : 0;
  int64_t* const classes = arena.take<int64_t>(count * args.head);
  const Heads<T> heads{classes, arena.take<T>(count * args.head),
                       arena.take<HeadSummary<T>>(count)};
  double* const totals = arena.take<double>(args.head ? count_tail_totals(args) : 0);
  if (args.head) {
    const TopArgs top{count, args.width, args.head, args.x, {classes, DType::kInt64}};
    Launch choosing = launch;
    choosing.scratch_bytes = top_scratch(top);
    choosing.scratch = arena.take<char>(choosing.scratch_bytes);
    if (arena.used() > launch.scratch_bytes) return arena.used();
    run_top(top, choosing);
  }
  const RowShape shape(rows, L::kCount);
  launch_kernel(serve_kernel<L>,
                {ceil_div<int64_t>(rows.rows(), shape.rows()), shape.threads,
                 shared_bytes<RowBuffers<L>>(shape.threads, 1 << shape.group_bits)},
                launch, args, rows, shape, heads);
  if (args.head) serve_tails(args, heads, totals, launch);
  return arena.used();
}

size_t run_serve_rows(const ServeRowsArgs& args, const Launch& launch) {
  RowArgs rows = describe_rows(args);
  if (args.head) rows.kernel = RowKernel::kCumsumUnsort, rows.width = args.head;
  ServeRowsArgs first = args;
  first.as_probabilities = args.ends_in_softmax();
  const size_t bytes =
      with_layout(rows, [&](auto layout) { return run<decltype(layout)>(first, rows, launch); });
  if (args.corrects() && bytes <= launch.scratch_bytes) serve_correction(args, launch);
  return bytes;
}

// What is sorted must fit in a block.
size_t serves_rows(const ServedSize& size) {
  const int widest = size.dtype == DType::kFloat64 ? kRowTile<double> : kRowTile<float>;
  return (size.head || size.width <= widest) && (!size.mixes || size.width <= kMaxMixedWidth);
}

}  // namespace

OC_KERNEL(serve_rows, ServeRowsArgs, run_serve_rows);
OC_QUESTION(serves_rows, ServedSize, serves_rows);

}  // namespace oc::cuda
