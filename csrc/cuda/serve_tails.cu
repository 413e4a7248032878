// Writes whole rows from their calibrated heads. A block takes a tile. One launch finds each tile's
// part of its row's total (see HeadSummary), and a second one writes.
#include "cuda/group.cuh"
#include "cuda/serving.cuh"
#include "cuda/wide_rows.cuh"

namespace oc::cuda {
namespace {

// Joins two parts of a total. Zero leaves the other as it is, since no result is above that.
struct Join {
  template <class V>
  OC_INLINE V operator()(V a, V b) const {
    return as_probabilities ? a + b : (a < b || a != a ? a : b);
  }

  bool as_probabilities;
};

// With no count of blocks, ptxas aims for six, and then spills on sm_80.
template <class T>
__global__ void __launch_bounds__(kWideThreads, kResidentBlocks<T>)
    total_kernel(ServeRowsArgs args, Heads<T> heads, double* totals) {
  Arena shared(shared_memory);
  const BlockGroup block(shared, kWideThreads);
  const RowArgs rows = describe_rows(args);
  const Tile<T> tile(args.width);
  const GlobalRow<T> x(rows, rows.x, tile);
  const Reading<T> reading(args);
  const HeadSummary<T> head = heads.summaries[tile.row];
  const Join join{args.as_probabilities};
  T scores[Tile<T>::kCount] = {}, own = 0;
  x.read(scores, x.in_order());
  OC_UNROLL
  for (int k = 0; k < Tile<T>::kCount; ++k) {
    const T score = scores[k];
    const T result = score < head.tail.edge ? head.tail.result(reading, score) : head.tail.base;
    const bool in_lowest = score < head.tail.edge && !reading.masks(score);
    const T part =
        args.as_probabilities ? exp_negative(result - head.highest) : (in_lowest ? result : 0);
    if (tile.holds(k)) own = join(spoils_row(reading.walked(score)) ? kNaN<T> : part, own);
  }
  const double total = block.reduce(double{own}, join, 0.0);
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

template <class T>
__global__ void __launch_bounds__(kWideThreads)
    write_kernel(ServeRowsArgs args, Heads<T> heads, const double* totals) {
  const RowArgs rows = describe_rows(args);
  const Tile<T> tile(args.width);
  const GlobalRow<T> x(rows, rows.x, tile);
  const Reading<T> reading(args);
  const HeadSummary<T> head = heads.summaries[tile.row];
  T scores[Tile<T>::kCount] = {};
  x.read(scores, x.in_order());

  const Join join{args.as_probabilities};
  const int tiles = Tile<T>::count(args.width);
  double own = 0, of_tiles;
  OC_NO_UNROLL
  for (int i = threadIdx.x % kWarp; i < tiles; i += kWarp) {
    own = join(own, totals[tile.row * tiles + i]);
  }
  WarpGroup(kWarp).scan<Direction::kForward>(own, join, 0.0, &of_tiles);
  const T total = static_cast<T>(join(double{head.total}, of_tiles)), share = 1 / total;
  const auto finished = [&](T score, T result) {
    if (args.as_probabilities) return exp_negative(result - head.highest) * share;
    return total != total ? total : reading.sunk(score, result, total);
  };

  T* const out = args.out.as<T>() + tile.row * args.width;
  OC_UNROLL
  for (int k = 0; k < Tile<T>::kCount; ++k) {
    const T result = finished(scores[k], head.tail.result(reading, scores[k]));
    if (tile.holds(k)) out[tile.start + tile.item(k)] = result;
  }
  __syncthreads();  // the head's results go on top
  OC_NO_UNROLL
  for (int rank = threadIdx.x; rank < args.head; rank += kWideThreads) {
    const int64_t at = tile.row * args.head + rank;
    const int index = static_cast<int>(heads.classes[at]);
    if (index >= tile.start && index < tile.start + tile.size) {
      out[index] = finished(x[index], heads.results[at]);
    }
  }
}

}  // namespace

int64_t count_tail_totals(const ServeRowsArgs& args) {
  const bool is_double = args.out.dtype == DType::kFloat64;
  return args.outer *
         (is_double ? Tile<double>::count(args.width) : Tile<float>::count(args.width));
}

template <class T>
void serve_tails(const ServeRowsArgs& args, Heads<T> heads, double* totals, const Launch& launch) {
  const Shape shape{count_tail_totals(args), kWideThreads, shared_bytes<BlockGroup>(kWideThreads)};
  launch_kernel(total_kernel<T>, shape, launch, args, heads, totals);
  launch_kernel(write_kernel<T>, shape, launch, args, heads, totals);
}

template void serve_tails(const ServeRowsArgs&, Heads<float>, double*, const Launch&);
template void serve_tails(const ServeRowsArgs&, Heads<double>, double*, const Launch&);

}  // namespace oc::cuda
