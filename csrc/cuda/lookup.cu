// Maps every logit through a table, and the gradient of that. Blocks take tiles of the flat tensor,
// and read the table through the cache.
#include "core/entry.h"
#include "core/half.h"
#include "core/table.h"
#include "cuda/sort.cuh"
#include "cuda/sum.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

// This thread's logits of the tile at `start`, a block's width apart. Past the end they are masks.
template <class T>
OC_DEVICE void read_tile(const LookupArgs& args, int64_t start, T (&held)[kItems]) {
  visit<T>(args.x, [&](auto* x) {
    OC_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const int64_t at = start + k * kWideThreads + threadIdx.x;
      held[k] = at < args.count() ? convert<T>(x[at]) : -kInfinity<T>;
    }
  });
}

// Offset is 32 bits where that holds the tensor, because a GPU divides 64-bit integers slowly.
template <class T, class Offset>
__global__ void __launch_bounds__(kWideThreads) forward_kernel(LookupArgs args) {
  const Table<T> table(args);
  const int64_t start = int64_t{blockIdx.x} * kWideTile;
  const Offset inner = args.inner, slice = args.width * inner;
  T held[kItems];
  read_tile(args, start, held);
  const T mask_level_image = table(kMaskLevel<T>);
  OC_UNROLL
  for (int k = 0; k < kItems; ++k) {
    const Offset at = start + k * kWideThreads + threadIdx.x;
    if (static_cast<int64_t>(at) >= args.count()) break;
    const T top = args.top.as<T>()[inner == 1 ? at / slice : at / slice * inner + at % inner];
    args.out.as<T>()[at] = keep_top(held[k], table(held[k]), top, table(top), mask_level_image);
  }
}

// A sum over the end of a sorted stretch, as far back as the table's entry stays the same.
struct Run {
  double sum;
  int64_t entry;

  static OC_INLINE Run none() { return {0, -1}; }

  OC_INLINE Run operator+(Run next) const {
    if (next.entry < 0) return *this;
    return {next.entry == entry ? sum + next.sum : next.sum, next.entry};
  }
};

template <class T>
struct Buffers {
  OC_INLINE explicit Buffers(Arena& shared) : sorter(shared), terms(shared.take<T>(kWideTile)) {}

  TileSorter<float> sorter;  // of (entry, place in the tile)
  T* terms;
};

// Adds each staged term to its entry's sum. The thread that sees an entry's run end adds it, so no
// two threads touch one sum.
template <class T>
OC_DEVICE void add_by_entry(const Buffers<T>& buffers, const Entry<float> (&sorted)[kItems],
                            double* sums) {
  const auto term = [&](int k) { return Run{buffers.terms[sorted[k].index], sorted[k].key}; };
  Run own = Run::none();
  OC_UNROLL
  for (int k = 0; k < kItems; ++k) own = own + term(k);
  Run run = buffers.sorter.group.template scan<Direction::kForward>(own, Plus{}, Run::none());
  OC_UNROLL
  for (int k = 0; k < kItems; ++k) {
    if (run.entry >= 0 && run.entry != sorted[k].key) sums[2 * run.entry] += run.sum;
    run = run + term(k);
  }
  if (threadIdx.x == kWideThreads - 1) sums[2 * run.entry] += run.sum;
}

// Floating-point atomics would not repeat, so a tile is sorted by entry and summed in runs.
template <class T>
__global__ void __launch_bounds__(kWideThreads, 2)
    backward_kernel(LookupArgs args, double* partial) {
  Arena shared(shared_memory);
  const Buffers<T> buffers(shared);
  const Table<T> table(args);
  const int me = threadIdx.x, size = 2 * (args.panels + 2);
  double* const sums = partial ? partial + int64_t{blockIdx.x} * size : nullptr;
  for (int i = me; sums && i < size; i += kWideThreads) sums[i] = 0;

  for (int64_t start = int64_t{blockIdx.x} * kWideTile; start < args.count();
       start += int64_t{gridDim.x} * kWideTile) {
    T grads[kItems], moments[kItems];
    Entry<float> sorted[kItems];
    read_tile(args, start, moments);
    OC_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const int64_t at = start + k * kWideThreads + me;
      const bool live = moments[k] > kMaskLevel<T>;
      const Place<T> place = table.locate(moments[k]);
      grads[k] = live ? args.grad.as<T>()[at] : 0;
      moments[k] = live ? grads[k] * place.offset : 0;
      sorted[k] = {static_cast<int>(place.entry), k * kWideThreads + me};
      if (args.out.data && at < args.count()) {
        visit<T>(args.out, [&](auto* out) { put(out + at, grads[k] * table.slope(place.entry)); });
      }
    }
    if (!sums) continue;
    sort(buffers.sorter.group, sorted, kWideTile, buffers.sorter.entries);
    OC_UNROLL
    for (int field = 0; field < 2; ++field) {
      OC_UNROLL
      for (int k = 0; k < kItems; ++k)
        buffers.terms[k * kWideThreads + me] = field ? moments[k] : grads[k];
      __syncthreads();  // the terms are staged
      add_by_entry(buffers, sorted, sums + field);
      __syncthreads();  // nobody still reads them
    }
  }
}

template <class T>
size_t run(const LookupArgs& args, const Launch& launch) {
  Shape shape{ceil_div<int64_t>(args.count(), kWideTile), kWideThreads};
  if (!args.grad.data) {
    const bool small = args.count() <= kLargest<int32_t>;
    launch_kernel(small ? forward_kernel<T, uint32_t> : forward_kernel<T, uint64_t>, shape, launch,
                  args);
    return 0;
  }
  shape.shared_bytes = shared_bytes<Buffers<T>>();
  const int size = 2 * (args.panels + 2);
  const int most = lesser<int>(kSummingBlocks, kSummingBytes / sizeof(double) / size + 1);
  if (args.grad_table.data) shape.blocks = lesser<int64_t>(shape.blocks, most);
  const int parts = args.grad_table.data ? static_cast<int>(shape.blocks) : 0;
  const size_t needed = sizeof(double) * parts * size;
  if (needed > launch.scratch_bytes) return needed;
  double* const partial = parts ? static_cast<double*>(launch.scratch) : nullptr;
  launch_kernel(backward_kernel<T>, shape, launch, args, partial);
  if (parts) sum_parts(partial, parts, size, args.grad_table, launch);
  return needed;
}

}  // namespace

size_t run_lookup(const LookupArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

OC_KERNEL(lookup, LookupArgs, run_lookup);

}  // namespace oc::cuda
