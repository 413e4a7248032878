// Corrects calibrated logits in place, and takes their softmax if that is asked for. Up to a warp
// takes each row, and a thread reads only the classes that it writes.
#include "core/correction.h"
#include "cuda/group.cuh"
#include "cuda/serving.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {
namespace {

// The classes that each thread should have, if the row is that wide.
constexpr int kClassesAThread = 4;

template <class T>
__global__ void __launch_bounds__(kWideThreads) correct_kernel(ServeRowsArgs args, int threads) {
  const WarpGroup group(threads);
  const Correction<T> correction(args);
  const int in_block = threadIdx.x / threads;
  const int64_t row = int64_t{blockIdx.x} * (kWideThreads / threads) + in_block;
  // Groups past the last row have no classes, and only take part in the shuffles.
  const int width = row < args.outer * args.inner ? args.width : 0;
  T* const out = args.out.as<T>() + row / args.inner * args.width * args.inner + row % args.inner;
  const auto each = [&](auto work) {
    OC_NO_UNROLL
    for (int k = group.member(); k < width; k += threads) work(k, out[k * args.inner]);
  };
  T top, total;
  const auto sum_masses = [&](T floor) {
    T least = kInfinity<T>;
    each([&](int, T logit) { least = lesser(-greater(logit, floor), least); });
    group.scan<Direction::kForward>(least, Min{}, kInfinity<T>, &least);
    double sum = 0;
    each([&](int, T logit) { sum += exp_negative(greater(logit, floor) + least); });
    group.scan<Direction::kForward>(T(sum), Plus{}, T{}, &total);
    top = -least;
  };
  const auto evidence = [&](T logit) {
    return correction.evidence(exp_negative(correction.floored(logit) - top), total);
  };

  T* const staged = reinterpret_cast<T*>(shared_memory) + in_block * args.width;
  if (correction.has_stage()) sum_masses(kMaskLevel<T>);
  if (args.mixing.data) {
    each([&](int k, T logit) { staged[k] = evidence(logit); });
    __syncwarp();  // the row's evidence is staged
  }
  each([&](int k, T& logit) {
    T mixed = 0;
    for (int j = 0; args.mixing.data && j < width; ++j) {
      mixed += args.mixing.as<T>()[k * width + j] * staged[j];
    }
    logit = correction.result(logit, correction.has_stage() ? evidence(logit) : T{}, mixed,
                              [&](const Array& array) { return array.as<T>()[k]; });
  });
  if (!args.as_probabilities) return;
  sum_masses(-kInfinity<T>);
  each([&](int, T& logit) { logit = exp_negative(logit - top) / total; });
}

template <class T>
void run(const ServeRowsArgs& args, const Launch& launch) {
  int threads = 1;
  while (threads < kWarp && threads * kClassesAThread < args.width) threads *= 2;
  const int rows = kWideThreads / threads;
  const size_t shared = args.mixing.data ? sizeof(T) * rows * args.width : 0;
  const Shape shape{ceil_div<int64_t>(args.outer * args.inner, rows), kWideThreads, shared};
  launch_kernel(correct_kernel<T>, shape, launch, args, threads);
}

}  // namespace

void serve_correction(const ServeRowsArgs& args, const Launch& launch) {
  args.out.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
}

}  // namespace oc::cuda
