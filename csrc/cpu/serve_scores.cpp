// The default calibrator of one score a row, or of many labels. A vector holds one label's scores.
#include "core/curve.h"
#include "core/entry.h"
#include "cpu/dense.h"
#include "cpu/parallel.h"

namespace oc::OC_TARGET {
namespace {

// Rows that share one pass over the labels' slopes, and stay in cache meanwhile.
constexpr int kBlockRows = 256;

template <class T, class Stored>
void serve_block(const ServeScoresArgs& args, const Stored* x, int64_t first) {
  using V = Vec<T>;
  constexpr int kStep = kLanes<T>;
  const int rows = lesser<int64_t>(kBlockRows, args.outer * args.inner - first);
  const int64_t columns = args.paired ? 2 : args.labels;
  int64_t places[kBlockRows];
  for (int64_t i = 0, outer = first / args.inner, inner = first % args.inner; i < rows; ++i) {
    places[i] = outer * columns * args.inner + inner;
    if (++inner == args.inner) inner = 0, ++outer;
  }
  const auto read = [&](const auto* from, int64_t column, T* values) {
    for (int i = 0; i < rows; ++i) values[i] = convert<T>(from[places[i] + column * args.inner]);
    store(values + rows, V{});
  };
  const auto write = [&](int64_t column, const T* values) {
    for (int i = 0; i < rows; ++i) args.out.as<T>()[places[i] + column * args.inner] = values[i];
  };
  const T* const grad = args.grad.as<T>();
  for (int64_t label = 0; label < args.labels; ++label) {
    T slopes[kMaxPieces];
    const T* const logs = args.log_slopes.as<T>() + label * args.pieces;
    for (int i = 0; i < args.pieces; i += kStep) {
      store(slopes + i, curve_slope(load_some<T>(logs + i, args.pieces - i)));
    }
    const auto slope = [&](int piece) { return slopes[piece]; };
    const Curve<V, decltype(slope)> curve(args, label, slope);

    // A label has the first of each, and a pair both. The results replace the scores.
    T scores[2][kBlockRows + kStep], grads[2][kBlockRows + kStep];
    for (int side = 0; side <= args.paired; ++side) {
      read(x, label + side, scores[side]);
      if (grad) read(grad, label + side, grads[side]);
    }
    for (int i = 0; i < rows; i += kStep) {
      V first = load<V>(scores[0] + i);
      if (!args.paired) {
        first = grad ? curve.pull_back(first, load<V>(grads[0] + i)) : curve.serve(first);
      } else if (V second = load<V>(scores[1] + i); grad) {
        V for_first = load<V>(grads[0] + i), for_second = load<V>(grads[1] + i);
        curve.pull_back(first, second, for_first, for_second);
        first = for_first;
        store(scores[1] + i, for_second);
      } else {
        curve.serve(first, second);
        store(scores[1] + i, second);
      }
      store(scores[0] + i, first);
    }
    for (int side = 0; side <= args.paired; ++side) write(label + side, scores[side]);
  }
}

template <class T>
void run(const ServeScoresArgs& args, const Launch& launch) {
  const int64_t rows = args.outer * args.inner, blocks = ceil_div<int64_t>(rows, kBlockRows);
  const int workers = count_workers(launch, blocks, rows * args.labels);
  share_out(workers, blocks, Shares::kHelped, [&](int, int64_t first, int64_t end) {
    visit<T>(args.x, [&](auto* x) {
      for (int64_t block = first; block < end; ++block) serve_block<T>(args, x, block * kBlockRows);
    });
  });
}

size_t run_serve_scores(const ServeScoresArgs& args, const Launch& launch) {
  args.out.dtype == DType::kFloat64 ? run<double>(args, launch) : run<float>(args, launch);
  return 0;
}

}  // namespace

OC_KERNEL(serve_scores, ServeScoresArgs, run_serve_scores);

}  // namespace oc::OC_TARGET
