// The k largest logits of each row. A launch reduces each segment of a row to its k best, and is
// repeated on those until one segment is left.
//
// Each thread finds the best of its share. The k-th of those is a bar that the whole head reaches,
// so only k threads read their share again, and the block sorts what they find.
#include "core/entry.h"
#include "core/half.h"
#include "cuda/sort.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

// Entries in each thread's share: few enough that k shares fit in a tile.
OC_INLINE int share_size(int k) { return lesser(kTopScan, kWideTile / lesser(k, kWideThreads)); }

OC_INLINE int count_segments(int width, int k) {
  return ceil_div(width, share_size(k) * kWideThreads);
}

// Reads `width` entries a row from `from`, or else the logits. Writes to `to`, or else the indices.
template <class T>
__global__ void __launch_bounds__(kWideThreads)
    top_kernel(TopArgs args, int width, const Entry<T>* from, Entry<T>* to) {
  Arena shared(shared_memory);
  const TileSorter<T> sorter(shared);
  const int k = args.k, me = threadIdx.x, segments = count_segments(width, k);
  const int64_t row = blockIdx.x / segments;
  const int size = share_size(k) * kWideThreads, start = blockIdx.x % segments * size;
  const int end = lesser(start + size, width);
  const auto for_share = [&](auto f) {
    if (from) {
      for (int i = start + me; i < end; i += kWideThreads) f(from[row * width + i]);
      return;
    }
    visit<T>(args.x, [&](auto* x) {
      for (int i = start + me; i < end; i += kWideThreads) {
        f(Entry<T>{sort_key(convert<T>(x[row * width + i])), i});
      }
    });
  };

  Entry<T> best = Entry<T>::padding();
  for_share([&](Entry<T> entry) { best = entry < best ? entry : best; });
  Entry<T> ranked[] = {best};
  sort(sorter.group, ranked, kWideThreads, sorter.entries);
  if (me == k - 1) sorter.entries.set(0, ranked[0]);
  __syncthreads();  // the bar is known
  const Entry<T> bar = k <= kWideThreads ? sorter.entries[0] : Entry<T>::padding();
  const auto passes = [&](Entry<T> entry) { return !(bar < entry) && entry < Entry<T>::padding(); };

  int own = 0, count;
  if (passes(best)) for_share([&](Entry<T> entry) { own += passes(entry); });
  // The scan's barriers also keep the candidates from landing on a bar that is still being read.
  int at = sorter.group.template scan<Direction::kForward>(own, Plus{}, 0, &count);
  if (own) {
    for_share([&](Entry<T> entry) {
      if (passes(entry)) sorter.entries.set(at++, entry);
    });
  }
  Entry<T> held[kItems];
  sorter.sort_staged(count, held);

  OC_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const int rank = me * kItems + i;
    if (rank >= k) break;
    if (to) {
      to[int64_t{blockIdx.x} * k + rank] = held[i];
    } else {
      args.indices.as<int64_t>()[row * k + rank] = held[i].index;
    }
  }
}

template <class T>
size_t run(const TopArgs& args, const Launch& launch) {
  if (args.k > kMaxHead) throw std::length_error("order_calib: the head is too long");
  const int first_round = count_segments(args.width, args.k);
  Arena arena(launch.scratch);
  Entry<T>* to = arena.take<Entry<T>>(first_round > 1 ? args.rows * first_round * args.k : 0);
  Entry<T>* spare = arena.take<Entry<T>>(first_round > 1 ? args.rows * first_round * args.k : 0);
  if (arena.used() > launch.scratch_bytes) return arena.used();

  const Entry<T>* from = nullptr;
  for (int width = args.width;;) {
    const int segments = count_segments(width, args.k);
    const Shape shape{args.rows * segments, kWideThreads, shared_bytes<TileSorter<T>>()};
    launch_kernel(top_kernel<T>, shape, launch, args, width, from, segments > 1 ? to : nullptr);
    if (segments == 1) return arena.used();
    from = to, width = segments * args.k;
    std::swap(to, spare);
  }
}

}  // namespace

size_t run_top(const TopArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

OC_KERNEL(top, TopArgs, run_top);

}  // namespace oc::cuda
