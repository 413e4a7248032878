// The k largest logits of each row. A launch reduces each segment of a row to its k best, and is
// repeated on those until one segment is left.
//
// Each thread finds the best of its share. The k-th of those is a bar that the whole head reaches,
// so only k threads read their share again, and the block sorts what they find.
#include "core/entry.h"
#include "core/half.h"
#include "core/network.h"
#include "cuda/group.cuh"
#include "cuda/merge.cuh"
#include "cuda/top.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

struct Exchange {
  template <class E>
  OC_DEVICE void operator()(E& a, E& b) const {
    const bool swap = b < a;
    const E low = swap ? b : a;
    b = swap ? a : b;
    a = low;
  }
};

// A merge sort across the block, whose threads leave with kCount consecutive ranks. Only the first
// `count` entries are real, and they are the only ones stored. `shared` is free when this returns.
template <class T, int kCount>
OC_DEVICE void sort(Entry<T> (&held)[kCount], int count, const SharedEntries<T>& shared) {
  const int first = threadIdx.x * kCount;
  sort_registers<0, kCount, Exchange>(held);
  for (int run = kCount; run < count; run *= 2) {
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (first + k < count) shared[first + k] = held[k];
    }
    __syncthreads();  // both runs are whole
    Runs::around(first, run, count).merge(shared, first, held);
    __syncthreads();  // nobody still reads them
  }
}

template <class T>
struct Buffers {
  OC_INLINE explicit Buffers(Arena& shared)
      : group(shared, kWideThreads), entries(shared, kWideTile) {}

  BlockGroup group;
  SharedEntries<T> entries;
};

// Entries in each thread's share: few enough that k shares fit in a tile.
OC_INLINE int share_size(int k) { return lesser(kTopScan, kWideTile / lesser(k, kWideThreads)); }

OC_INLINE int count_segments(int width, int k) {
  return ceil_div(width, share_size(k) * kWideThreads);
}

// Reads `width` entries a row from `from`, or else the logits. Writes to `to`, or else the indices.
template <class T>
__global__ void __launch_bounds__(kWideThreads, kStreamingBlocks)
    top_kernel(TopArgs args, int width, const Entry<T>* from, Entry<T>* to) {
  Arena shared(shared_memory);
  const Buffers<T> buffers(shared);
  const SharedEntries<T>& entries = buffers.entries;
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
  sort(ranked, kWideThreads, entries);
  if (me == k - 1) entries[0] = ranked[0];
  __syncthreads();  // the bar is known
  const Entry<T> bar = k <= kWideThreads ? entries[0] : Entry<T>::padding();
  const auto passes = [&](Entry<T> entry) { return !(bar < entry) && entry < Entry<T>::padding(); };

  int own = 0, count;
  if (passes(best)) for_share([&](Entry<T> entry) { own += passes(entry); });
  // The scan's barriers also keep the candidates from landing on a bar that is still being read.
  int at = buffers.group.template scan<Direction::kForward>(own, Plus{}, 0, &count);
  if (own) {
    for_share([&](Entry<T> entry) {
      if (passes(entry)) entries[at++] = entry;
    });
  }
  __syncthreads();  // the candidates are all there
  Entry<T> held[kItems];
  OC_UNROLL
  for (int i = 0; i < kItems; ++i) {
    held[i] = Entry<T>::padding();
    if (me * kItems + i < count) held[i] = entries[me * kItems + i];
  }
  // Each thread first overwrites only the entries that it has just read.
  sort(held, count, entries);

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

// Where the rounds leave their entries, in turn.
template <class T>
struct Rounds {
  Rounds(Arena& scratch, const TopArgs& args) {
    const int segments = count_segments(args.width, args.k);
    const int64_t entries = segments > 1 ? args.rows * segments * args.k : 0;
    to = scratch.take<Entry<T>>(entries), spare = scratch.take<Entry<T>>(entries);
  }

  Entry<T>*to, *spare;
};

template <class T>
size_t run(const TopArgs& args, const Launch& launch) {
  if (args.k > kMaxHead) throw std::length_error("order_calib: the head is too long");
  Arena arena(launch.scratch);
  auto [to, spare] = Rounds<T>(arena, args);
  if (arena.used() > launch.scratch_bytes) return arena.used();

  const Entry<T>* from = nullptr;
  for (int width = args.width;;) {
    const int segments = count_segments(width, args.k);
    const Shape shape{args.rows * segments, kWideThreads, shared_bytes<Buffers<T>>()};
    launch_kernel(top_kernel<T>, shape, launch, args, width, from, segments > 1 ? to : nullptr);
    if (segments == 1) return arena.used();
    from = to, width = segments * args.k;
    std::swap(to, spare);
  }
}

}  // namespace

size_t top_scratch(const TopArgs& args) {
  return args.x.dtype == DType::kFloat64 ? shared_bytes<Rounds<double>>(args)
                                         : shared_bytes<Rounds<float>>(args);
}

size_t run_top(const TopArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

OC_KERNEL(top, TopArgs, run_top);

}  // namespace oc::cuda
