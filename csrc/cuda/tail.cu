// Writes a row from its head's heights and its tail's slope, and the gradient of that. A block
// takes a tile of one row.
#include "core/tail.h"

#include "core/half.h"
#include "cuda/group.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

struct Sums {
  double grad, moment;

  OC_INLINE Sums operator+(Sums other) const { return {grad + other.grad, moment + other.moment}; }
};

// Calls f(offset in x, class, logit) for this thread's part of the block's tile. All its loads are
// in flight before the first call.
template <class T, class F>
OC_DEVICE void for_tile(const TailArgs& args, int64_t row, int tile, F f) {
  const int first = tile * kWideTile + threadIdx.x;
  T held[kItems] = {};
  visit<T>(args.x, [&](auto* x) {
    OC_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const int i = first + k * kWideThreads;
      if (i < args.width) held[k] = convert<T>(x[row * args.width + i]);
    }
  });
  OC_UNROLL
  for (int k = 0; k < kItems; ++k) {
    const int i = first + k * kWideThreads;
    if (i < args.width) f(row * args.width + i, i, held[k]);
  }
}

template <class T>
__global__ void __launch_bounds__(kWideThreads) forward_kernel(TailArgs args, int tiles) {
  const int64_t row = blockIdx.x / tiles;
  const int tile = blockIdx.x % tiles;
  const Tail<T> tail(args, row);
  T* const out = args.out.as<T>();
  for_tile<T>(args, row, tile, [&](int64_t at, int, T x) { out[at] = tail.result(x); });
  __syncthreads();  // the head's heights go on top
  for (int rank = threadIdx.x; rank < args.k; rank += kWideThreads) {
    const int i = tail.head_class(rank);
    if (i / kWideTile == tile) out[row * args.width + i] = tail.heights[rank];
  }
}

template <class T>
__global__ void __launch_bounds__(kWideThreads)
    backward_kernel(TailArgs args, int tiles, Sums* partial) {
  Arena shared(shared_memory);
  const BlockGroup block(shared, kWideThreads);
  const int64_t row = blockIdx.x / tiles;
  const Tail<T> tail(args, row);
  T sum = 0, moment = 0;
  for_tile<T>(args, row, blockIdx.x % tiles, [&](int64_t at, int i, T x) {
    const bool live = tail.holds(x, static_cast<T>(i)) && x > kMaskLevel<T>;
    const T grad = args.grad.as<T>()[at];
    if (live) sum += grad, moment += grad * tail.gap(x);
    visit<T>(args.out, [&](auto* out) { put(out + at, live ? grad * tail.slope : 0); });
  });
  const Sums total = block.reduce(Sums{sum, moment}, Plus{}, Sums{});
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

// A block a row.
template <class T>
__global__ void __launch_bounds__(kWideThreads)
    finish_kernel(TailArgs args, int tiles, const Sums* partial) {
  Arena shared(shared_memory);
  const BlockGroup block(shared, kWideThreads);
  const int64_t row = blockIdx.x;
  Sums own{};
  for (int tile = threadIdx.x; tile < tiles; tile += kWideThreads)
    own = own + partial[row * tiles + tile];
  const Sums total = block.reduce(own, Plus{}, Sums{});
  const Tail<T> tail(args, row);
  for (int rank = threadIdx.x; rank < args.k; rank += kWideThreads) {
    tail.finish_backward(args, row, rank, total.grad, total.moment);
  }
}

template <class T>
size_t run(const TailArgs& args, const Launch& launch) {
  const int tiles = ceil_div(args.width, kWideTile);
  Shape shape{args.rows * tiles, kWideThreads, shared_bytes<BlockGroup>(kWideThreads)};
  if (!args.grad.data) {
    launch_kernel(forward_kernel<T>, shape, launch, args, tiles);
    return 0;
  }
  const size_t needed = shape.blocks * sizeof(Sums);
  if (needed > launch.scratch_bytes) return needed;
  Sums* const partial = static_cast<Sums*>(launch.scratch);
  launch_kernel(backward_kernel<T>, shape, launch, args, tiles, partial);
  shape.blocks = args.rows;
  launch_kernel(finish_kernel<T>, shape, launch, args, tiles, partial);
  return needed;
}

}  // namespace

size_t run_tail(const TailArgs& args, const Launch& launch) {
  return args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

}  // namespace oc::cuda
