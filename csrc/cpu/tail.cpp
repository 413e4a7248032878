// Writes a row from its head's heights and its tail's slope, and the gradient of that.
#include "core/tail.h"

#include "cpu/dense.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {
namespace {

template <class T, class Stored>
void forward(const TailArgs& args, int64_t row, const Stored* x) {
  const Tail<T> tail(args, row);
  const int width = args.width;
  T* const out = args.out.as<T>() + row * width;
  for (int i = 0; i < width; i += kLanes<T>) {
    store_some(out + i, width - i, tail.result(load_some<T>(x + i, width - i)));
  }
  for (int rank = 0; rank < args.k; ++rank) out[tail.head_class(rank)] = tail.heights[rank];
}

template <class T, class Stored>
void backward(const TailArgs& args, int64_t row, const Stored* x) {
  using V = Vec<T>;
  // Short sums in each lane are carried on in float64.
  constexpr int kStretch = 32 * kLanes<T>;
  const Tail<T> tail(args, row);
  const int width = args.width;
  const T* const grad = args.grad.as<T>() + row * width;
  Stored* const out = args.out.as<Stored>() + row * width;
  double sum = 0, moment = 0;
  for (int first = 0; first < width; first += kStretch) {
    V sums{}, moments{};
    for (int i = first; i < lesser(first + kStretch, width); i += kLanes<T>) {
      const V v = load_some<T>(x + i, width - i, -kInfinity<T>);
      const V given = load_some<T>(grad + i, width - i);
      const auto live = tail.holds(v, iota<V>() + static_cast<T>(i)) & (v > kMaskLevel<T>);
      sums += live ? given : V{};
      moments += live ? given * tail.gap(v) : V{};
      store_some(out + i, width - i, live ? given * tail.slope : V{});
    }
    sum += reduce(sums, Plus{})[0];
    moment += reduce(moments, Plus{})[0];
  }
  for (int rank = 0; rank < args.k; ++rank) tail.finish_backward(args, row, rank, sum, moment);
}

template <class T>
void run(const TailArgs& args, const Launch& launch) {
  const int64_t elements = args.rows * args.width;
  expect_writes(args.out.data, elements * element_size(args.out.dtype));
  const int workers = count_workers(launch, args.rows, elements / kLightWork);
  share_out(workers, args.rows, Shares::kHelped, [&](int, int64_t first, int64_t end) {
    visit<T>(args.x, [&](auto* x) {
      for (int64_t row = first; row < end; ++row) {
        args.grad.data ? backward<T>(args, row, x + row * args.width)
                       : forward<T>(args, row, x + row * args.width);
      }
    });
  });
}

}  // namespace

size_t run_tail(const TailArgs& args, const Launch& launch) {
  args.x.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
  return 0;
}

}  // namespace oc::OC_TARGET
