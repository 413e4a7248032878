// The default calibrator of one score a row, or of many labels. A block takes a tile of the scores.
#include "core/curve.h"
#include "core/entry.h"
#include "core/half.h"
#include "cuda/launch.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

// If there are no more slopes than a tile has scores, they are worked out once and `kStaged`.
template <class T, bool kBackward, bool kStaged, bool kPaired = false>
__global__ void __launch_bounds__(kWideThreads) curve_kernel(ServeScoresArgs args, int64_t count) {
  T* const staged = reinterpret_cast<T*>(shared_memory);
  const T* const logs = args.log_slopes.as<T>();
  if constexpr (kStaged) {
    // By piece and then by label, so that neighbouring labels are in different banks.
    for (int i = threadIdx.x; i < args.labels * args.pieces; i += kWideThreads) {
      staged[i % args.pieces * args.labels + i / args.pieces] = curve_slope(logs[i]);
    }
    __syncthreads();  // the slopes are staged
  }
  const int64_t start = int64_t{blockIdx.x} * kWideTile, end = lesser(start + kWideTile, count);
  OC_NO_UNROLL
  for (int64_t at = start + threadIdx.x; at < end; at += kWideThreads) {
    const int label = args.labels == 1 ? 0 : at / args.inner % args.labels;
    const auto slope = [&](int piece) {
      return kStaged ? staged[piece * args.labels + label]
                     : curve_slope(logs[int64_t{label} * args.pieces + piece]);
    };
    const Curve<T, decltype(slope)> curve(args, label, slope);
    T* const out = args.out.as<T>();
    const T* const grad = args.grad.as<T>();
    T score, second;
    if constexpr (kPaired) {
      const int64_t first = args.inner == 1 ? 2 * at : at + at / args.inner * args.inner;
      visit<T>(args.x, [&](auto* x) {
        score = convert<T>(x[first]), second = convert<T>(x[first + args.inner]);
      });
      if constexpr (kBackward) {
        T for_first = grad[first], for_second = grad[first + args.inner];
        curve.pull_back(score, second, for_first, for_second);
        out[first] = for_first, out[first + args.inner] = for_second;
      } else {
        curve.serve(score, second);
        out[first] = score, out[first + args.inner] = second;
      }
    } else {
      visit<T>(args.x, [&](auto* x) { score = convert<T>(x[at]); });
      out[at] = kBackward ? curve.pull_back(score, grad[at]) : curve.serve(score);
    }
  }
}

template <class T, bool kBackward>
void run(const ServeScoresArgs& args, const Launch& launch) {
  const int64_t count = args.outer * args.labels * args.inner;
  const int64_t slopes = int64_t{args.labels} * args.pieces;
  const bool staged = slopes <= kWideTile;
  const Shape shape{ceil_div<int64_t>(count, kWideTile), kWideThreads,
                    staged ? slopes * sizeof(T) : 0};
  const auto alone = staged ? curve_kernel<T, kBackward, true> : curve_kernel<T, kBackward, false>;
  launch_kernel(args.paired ? curve_kernel<T, kBackward, true, true> : alone, shape, launch, args,
                count);
}

size_t run_serve_scores(const ServeScoresArgs& args, const Launch& launch) {
  const auto with = [&](auto number) {
    using T = decltype(number);
    args.grad.data ? run<T, true>(args, launch) : run<T, false>(args, launch);
  };
  args.out.dtype == DType::kFloat64 ? with(0.0) : with(0.0f);
  return 0;
}

}  // namespace

OC_KERNEL(serve_scores, ServeScoresArgs, run_serve_scores);

}  // namespace oc::cuda
