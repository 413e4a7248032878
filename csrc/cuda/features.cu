// Puts the lowest other logit in place of each mask. Some lanes of a warp, a power of two, share a
// row. They read it once for each thing that they need to know, and all but the first hit the
// cache.
#include "core/entry.h"
#include "core/features.h"
#include "cuda/launch.cuh"

namespace oc::cuda {
namespace {

constexpr int kThreads = 256;
// Rows get enough lanes that each has at most this many logits, or else a whole warp.
constexpr int kLogitsALane = 4;

template <class T, class Op>
OC_DEVICE T over_lanes(T v, int lanes, Op op) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    v = op(v, __shfl_xor_sync(0xffffffff, v, distance));
  }
  return v;
}

template <class T, class Stored, bool kBackward>
__global__ void __launch_bounds__(kThreads) fill_masks_kernel(FeatureArgs args, int lane_bits) {
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> lane_bits;
  const int lanes = 1 << lane_bits, first = threadIdx.x & (lanes - 1);
  // Lanes past the last row stay for the shuffles.
  const int count = row < args.rows ? args.count() : 0;
  const auto x = [&](int i) { return convert<T>(args.x.as<Stored>()[args.source(row, i)]); };

  T lowest = -kMaskLevel<T>;
  for (int i = first; i < count; i += lanes) lowest = lesser(bounded(x(i)), lowest);
  lowest = over_lanes(lowest, lanes, [](T a, T b) { return lesser(a, b); });
  if constexpr (kBackward) {
    const T* const grad = args.grad.as<T>() + row * count;
    T sum = 0, ties = 0;
    for (int i = first; i < count; i += lanes) {
      if (!(x(i) > kMaskLevel<T>)) sum += grad[i];
      ties += bounded(x(i)) == lowest;
    }
    const T share = over_lanes(sum, lanes, Plus{}) / over_lanes(ties, lanes, Plus{});
    for (int i = first; i < count; i += lanes) {
      Stored* const out = args.out.as<Stored>() + args.source(row, i);
      put(out, convert<T>(*out) + feature_grad(x(i), grad[i], lowest, share));
    }
  } else {
    for (int i = first; i < count; i += lanes)
      args.out.as<T>()[row * count + i] = feature(x(i), lowest);
  }
}

template <class T>
void fill(const FeatureArgs& args, const Launch& launch) {
  const int lane_bits = ceil_log2(lesser(ceil_div(args.count(), kLogitsALane), kWarp));
  visit<T>(args.x, [&](auto* x) {
    using Stored = std::remove_pointer_t<decltype(x)>;
    launch_kernel(
        args.grad.data ? fill_masks_kernel<T, Stored, true> : fill_masks_kernel<T, Stored, false>,
        {ceil_div<int64_t>(args.rows << lane_bits, kThreads), kThreads}, launch, args, lane_bits);
  });
}

}  // namespace

void fill_masks(const FeatureArgs& args, const Launch& launch) {
  args.x.dtype == DType::kFloat64 ? fill<double>(args, launch) : fill<float>(args, launch);
}

OC_KERNEL(features, FeatureArgs, run_features);

}  // namespace oc::cuda
