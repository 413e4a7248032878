// Maps every logit through a table or a line, and the gradient of that. Blocks take tiles of the
// flat tensor.
#include "core/entry.h"
#include "core/half.h"
#include "core/table.h"
#include "cuda/sort.cuh"
#include "cuda/sum.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

OC_INLINE int table_size(const LookupArgs& args) { return 2 * (args.panels + 2); }

// A value and its slope, which one instruction moves.
template <class T>
using Entry = Vector<T, 2>;

// A thread's logits in one tile. They lie a warp apart, and each warp's lie together.
template <class T, int kHeld = kMostRanks<T>>
struct Share {
  static constexpr int kCount = kHeld, kTile = kCount * kWideThreads;

  OC_DEVICE Share(const LookupArgs& args, int64_t tile)
      : first(tile * kTile + threadIdx.x / kWarp * kWarp * kCount + threadIdx.x % kWarp),
        remaining(static_cast<int>(lesser<int64_t>(args.count() - first, kTile))) {}

  OC_DEVICE bool holds(int k) const { return k * kWarp < remaining; }

  template <class Stored>
  OC_DEVICE void read(const Stored* data, T (&held)[kCount], T past_the_end) const {
    data += first;
    OC_UNROLL
    for (int k = 0; k < kCount; ++k)
      held[k] = holds(k) ? convert<T>(data[k * kWarp]) : past_the_end;
  }

  OC_DEVICE void read_logits(const LookupArgs& args, T (&held)[kCount]) const {
    visit<T>(args.x, [&](auto* x) { read(x, held, -kInfinity<T>); });
  }

  template <class Stored>
  OC_DEVICE void write(Stored* data, const T (&held)[kCount]) const {
    data += first;
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (holds(k)) put(data + k * kWarp, held[k]);
    }
  }

  int64_t first;
  int remaining;
};

// Calls visit(tile) for each of the block's tiles.
template <class Visit>
OC_DEVICE void for_tiles(const LookupArgs& args, int size, Visit visit) {
  OC_NO_UNROLL
  for (int64_t tile = blockIdx.x; tile * size < args.count(); tile += gridDim.x) visit(tile);
}

// Offset is 32 bits where that holds the tensor, because a GPU divides 64-bit integers slowly.
// A table that fits is `kStaged` in shared memory, where lanes do not each wait for a cache line.
template <class T, template <class> class Map, class Offset, bool kStaged = false>
__global__ void __launch_bounds__(kWideThreads, kStreamingBlocks) forward_kernel(LookupArgs args) {
  if constexpr (kStaged) {
    Entry<T>* const staged = reinterpret_cast<Entry<T>*>(shared_memory);
    for (int i = threadIdx.x; i < table_size(args) / 2; i += kWideThreads) {
      staged[i] = args.table.as<Entry<T>>()[i];
    }
    args.table.data = staged;
    __syncthreads();  // the table is staged
  }
  const Map<T> map(args);
  const Offset inner = args.inner, slice = args.width * inner;
  const T mask_level_image = map(kMaskLevel<T>);
  for_tiles(args, kRowTile<T>, [&](int64_t tile) {
    const Share<T> share(args, tile);
    T held[Share<T>::kCount];
    share.read_logits(args, held);
    // The row's top holds up to this logit of the thread's, which in wide rows is most of them.
    int top_lasts = -1;
    T top = 0, top_image = 0;
    OC_UNROLL
    for (int k = 0; k < Share<T>::kCount; ++k) {
      if (k * kWarp > top_lasts && share.holds(k)) {
        const Offset at = share.first + k * kWarp, outer = at / slice;
        if (inner == 1) top_lasts = k * kWarp + static_cast<int>((outer + 1) * slice - 1 - at);
        top = args.top.as<T>()[inner == 1 ? outer : outer * inner + at % inner];
        top_image = map(top);
      }
      held[k] = keep_top(held[k], map(held[k]), top, top_image, mask_level_image);
    }
    share.write(args.out.as<T>(), held);
  });
}

// The gradient for a table entry's value, and for its slope.
template <class T>
struct alignas(2 * sizeof(T)) Moments {
  T value, slope;

  OC_INLINE Moments operator+(Moments other) const {
    return {value + other.value, slope + other.slope};
  }
};

// Writes a share's gradient for x, and calls add(k, entry, moments) for each of its logits.
template <class T, int kCount, class Add>
OC_DEVICE void differentiate(const LookupArgs& args, const Share<T, kCount>& share, Add add) {
  const Table<T> table(args);
  T x[kCount], grads[kCount];
  share.read_logits(args, x);
  share.read(args.grad.as<T>(), grads, 0);
  OC_UNROLL
  for (int k = 0; k < kCount; ++k) {
    const bool live = x[k] > kMaskLevel<T>;
    const Place<T> place = table.locate(x[k]);
    const T grad = live ? grads[k] : 0;
    add(k, static_cast<int>(place.entry), Moments<T>{grad, live ? grad * place.offset : 0});
    grads[k] = grad * table.slope(place.entry);
  }
  if (args.out.data) visit<T>(args.out, [&](auto* out) { share.write(out, grads); });
}

// For a table that needs no gradient, and for a line. A line's one sum stays in registers, and each
// block writes its part to `partial`, if that is there.
template <class T, template <class> class Map>
__global__ void __launch_bounds__(kWideThreads)
    streaming_backward_kernel(LookupArgs args, double* partial) {
  const Map<T> map(args);
  double moment = 0;
  for_tiles(args, kWideTile, [&](int64_t tile) {
    const Share<T, kItems> share(args, tile);
    T x[kItems], grads[kItems], own = 0;
    share.read_logits(args, x);
    share.read(args.grad.as<T>(), grads, 0);
    OC_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const bool live = x[k] > kMaskLevel<T>;
      own += live ? grads[k] * x[k] : 0;
      grads[k] = live ? grads[k] * map.slope_at(x[k]) : 0;
    }
    moment += own;
    if (args.out.data) visit<T>(args.out, [&](auto* out) { share.write(out, grads); });
  });
  if constexpr (std::is_same_v<Map<T>, Line<T>>) {
    if (!partial) return;
    Arena shared(shared_memory);
    const double total = BlockGroup(shared, kWideThreads).reduce(moment, Plus{}, 0.0);
    if (threadIdx.x == 0) partial[blockIdx.x] = map.grad_log(total);
  }
}

// A sum over the end of a sorted stretch, as far back as the table's entry stays the same.
struct Run {
  Moments<double> sum;
  int entry;

  static OC_INLINE Run none() { return {{}, -1}; }

  OC_INLINE Run operator+(Run next) const {
    if (next.entry < 0) return *this;
    return {next.entry == entry ? sum + next.sum : next.sum, next.entry};
  }
};

template <class T>
struct Buffers {
  using SortLayout = Layout<float, kMostRanks<T>>;

  OC_INLINE explicit Buffers(Arena& shared)
      : values(shared.take<T>(kRowTile<T>)),
        slopes(shared.take<T>(SortLayout::own(kWideThreads))),
        block(shared, kWideThreads) {}

  // The tile's moments. The sort first uses `slopes` as its spare.
  T *values, *slopes;
  BlockGroup block;
};

// The thread that sees a run end adds it to its entry's sums, so no two threads touch one sum. A
// thread sums its own stretch in T, and runs go on from thread to thread in float64.
template <class T, int kCount>
OC_DEVICE void add_runs(const Buffers<T>& buffers, const float (&sorted)[kCount],
                        Moments<double>* sums) {
  const auto add = [&](Run run) { sums[run.entry] = sums[run.entry] + run.sum; };
  const auto run_of = [](Moments<T> sum, int entry) { return Run{{sum.value, sum.slope}, entry}; };
  const int first_entry = digit_of(sorted[0]);
  int entry = first_entry;
  Moments<T> sum{}, first_sum{};
  OC_UNROLL
  for (int k = 0; k < kCount; ++k) {
    if (digit_of(sorted[k]) != entry) {
      if (entry == first_entry) {
        first_sum = sum;
      } else {
        add(run_of(sum, entry));
      }
      entry = digit_of(sorted[k]), sum = {};
    }
    const int place = place_of(sorted[k]);
    sum = sum + Moments<T>{buffers.values[place], buffers.slopes[place]};
  }
  // The scan's barriers also keep the next tile from overwriting terms that are still being read.
  const Run last = run_of(sum, entry);
  const Run before = buffers.block.template scan<Direction::kForward>(last, Plus{}, Run::none());
  if (before.entry >= 0 && before.entry != first_entry) add(before);
  if (entry != first_entry) add(before + run_of(first_sum, first_entry));
  if (threadIdx.x == kWideThreads - 1) add(before + last);
}

// Floating-point atomics would not repeat, so a tile is sorted by entry and summed in runs.
template <class T>
__global__ void __launch_bounds__(kWideThreads, kResidentBlocks<T>)
    backward_kernel(LookupArgs args, Moments<double>* partial) {
  constexpr int kCount = Share<T>::kCount;
  Arena shared(shared_memory);
  const Buffers<T> buffers(shared);
  const int me = threadIdx.x, entries = args.panels + 2;
  Moments<double>* const sums = partial + int64_t{blockIdx.x} * entries;
  for (int i = me; i < entries; i += kWideThreads) sums[i] = {};

  for_tiles(args, kRowTile<T>, [&](int64_t tile) {
    float words[kCount];
    T slopes[kCount];
    // In two halves, for want of registers.
    OC_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Share<T, kCount / 2> share(args, 2 * tile + half);
      differentiate(args, share, [&](int in_half, int entry, Moments<T> moments) {
        const int k = half * kCount / 2 + in_half;
        words[k] = make_word(entry, k * kWideThreads + me);
        buffers.values[k * kWideThreads + me] = moments.value;
        slopes[k] = moments.slope;
      });
    }
    sort_words<typename Buffers<T>::SortLayout>(kWideThreads, words,
                                                reinterpret_cast<float*>(buffers.slopes));
    OC_UNROLL
    for (int k = 0; k < kCount; ++k) buffers.slopes[k * kWideThreads + me] = slopes[k];
    __syncthreads();  // the terms are staged
    add_runs(buffers, words, sums);
  });
}

template <class T, template <class> class Map>
void run_forward(const LookupArgs& args, const Launch& launch) {
  Shape shape{ceil_div<int64_t>(args.count(), kRowTile<T>), kWideThreads};
  if (args.count() > kLargest<int32_t>) {
    return launch_kernel(forward_kernel<T, Map, uint64_t>, shape, launch, args);
  }
  if constexpr (std::is_same_v<Map<T>, Table<T>>) {
    const size_t bytes = table_size(args) * sizeof(T);
    const bool is_aligned = reinterpret_cast<uintptr_t>(args.table.data) % sizeof(Entry<T>) == 0;
    if (bytes <= kStagedTableBytes && is_aligned) {
      shape = {lesser<int64_t>(shape.blocks, kStagingBlocks), kWideThreads, bytes};
      return launch_kernel(forward_kernel<T, Map, uint32_t, true>, shape, launch, args);
    }
  }
  launch_kernel(forward_kernel<T, Map, uint32_t>, shape, launch, args);
}

template <class T, template <class> class Map>
size_t run_backward(const LookupArgs& args, const Launch& launch) {
  constexpr bool kIsTable = std::is_same_v<Map<T>, Table<T>>;
  const bool sorts = kIsTable && args.grad_table.data;
  const int64_t tiles = ceil_div<int64_t>(args.count(), sorts ? kRowTile<T> : kWideTile);
  const int size = kIsTable ? table_size(args) : 1;
  const int parts =
      args.grad_table.data ? summing_parts(lesser<int64_t>(tiles, kSummingBlocks), size) : 0;
  const size_t needed = sizeof(double) * parts * size;
  if (needed > launch.scratch_bytes) return needed;
  auto* const partial = static_cast<double*>(parts ? launch.scratch : nullptr);
  if (sorts) {
    const Shape shape{parts, kWideThreads, shared_bytes<Buffers<T>>()};
    launch_kernel(backward_kernel<T>, shape, launch, args,
                  reinterpret_cast<Moments<double>*>(partial));
  } else {
    const Shape shape{parts ? parts : tiles, kWideThreads, shared_bytes<BlockGroup>(kWideThreads)};
    launch_kernel(streaming_backward_kernel<T, Map>, shape, launch, args, partial);
  }
  if (parts) sum_parts(partial, parts, size, args.grad_table, launch);
  return needed;
}

template <template <class> class Map>
size_t run(const LookupArgs& args, const Launch& launch) {
  const auto with = [&](auto number) -> size_t {
    using T = decltype(number);
    if (args.grad.data) return run_backward<T, Map>(args, launch);
    run_forward<T, Map>(args, launch);
    return 0;
  };
  return args.x.dtype == DType::kFloat64 ? with(0.0) : with(0.0f);
}

}  // namespace

OC_KERNEL(lookup, LookupArgs, run<Table>);
OC_KERNEL(temper, LookupArgs, run<Line>);

}  // namespace oc::cuda
