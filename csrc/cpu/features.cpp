// Puts the lowest other logit in place of each mask. A stretch of rows that has none is only
// copied.
#include "core/features.h"

#include "core/entry.h"
#include "cpu/dense.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {
namespace {

// About how many logits are searched for masks at a time.
constexpr int kStretch = 1024;

template <class T, class Stored>
bool are_own_features(const Stored* x, int64_t count) {
  Bits<Vec<T>> others{};
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    others |= ~is_own_feature(load_some<T>(x + i, count - i));
  }
  return !any(others);
}

template <class T, class Stored>
void pass_on(const FeatureArgs& args, const Stored* x, int64_t first, int64_t end) {
  if (args.grad.data) {
    Stored* const out = args.out.as<Stored>();
    const T* const grad = args.grad.as<T>();
    _Pragma("omp simd") for (int64_t i = first; i < end; ++i)
        put(out + i, convert<T>(out[i]) + grad[i]);
  } else if (args.out.data != x) {
    T* const out = args.out.as<T>();
    _Pragma("omp simd") for (int64_t i = first; i < end; ++i) put(out + i, x[i]);
  }
}

// Feature i comes from x[source(i)].
template <class T, class Stored, class Source>
void fill_row(const FeatureArgs& args, const Stored* x, int64_t row, Source source) {
  const int count = args.count();
  const auto logit = [=](int i) { return convert<T>(x[source(i)]); };
  T lowest = -kMaskLevel<T>;
  _Pragma("omp simd reduction(min : lowest)") for (int i = 0; i < count; ++i) lowest =
      lesser(bounded(logit(i)), lowest);
  if (!args.grad.data) {
    T* const out = args.out.as<T>() + row * count;
    _Pragma("omp simd") for (int i = 0; i < count; ++i) out[i] = feature(logit(i), lowest);
    return;
  }
  const T* const grad = args.grad.as<T>() + row * count;
  T sum = 0, ties = 0;
  _Pragma("omp simd reduction(+ : sum, ties)") for (int i = 0; i < count; ++i) {
    sum += logit(i) > kMaskLevel<T> ? 0 : grad[i];
    ties += bounded(logit(i)) == lowest ? 1 : 0;
  }
  Stored* const out = args.out.as<Stored>();
  const T share = sum / ties;
  for (int i = 0; i < count; ++i) {
    put(out + source(i),
        convert<T>(out[source(i)]) + feature_grad(logit(i), grad[i], lowest, share));
  }
}

template <class T, class Stored>
void fill_rows(const FeatureArgs& args, const Stored* x, int64_t first, int64_t end) {
  const int width = args.width;
  if (args.ranks) {
    for (int64_t row = first; row < end; ++row) {
      fill_row<T>(args, x, row, [&](int i) { return args.source(row, i); });
    }
    return;
  }
  for (int64_t row = first, stop; row < end; row = stop) {
    stop = lesser(row + ceil_div(kStretch, width), end);
    if (are_own_features<T>(x + row * width, (stop - row) * width)) {
      pass_on<T>(args, x, row * width, stop * width);
      continue;
    }
    for (; row < stop; ++row) fill_row<T>(args, x, row, [=](int i) { return row * width + i; });
  }
}

template <class T>
void fill(const FeatureArgs& args, const Launch& launch) {
  const int64_t elements = args.rows * args.count();
  if (!args.grad.data) expect_writes(args.out.data, elements * sizeof(T));
  const int workers = count_workers(launch, args.rows, elements / kLightWork);
  share_out(workers, args.rows, Shares::kHelped, [&](int, int64_t first, int64_t end) {
    visit<T>(args.x, [&](auto* x) { fill_rows<T>(args, x, first, end); });
  });
}

}  // namespace

void fill_masks(const FeatureArgs& args, const Launch& launch) {
  args.x.dtype == DType::kFloat64 ? fill<double>(args, launch) : fill<float>(args, launch);
}

OC_KERNEL(features, FeatureArgs, run_features);

}  // namespace oc::OC_TARGET
