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
  const auto read = [&](int64_t column, T* scores) {
    for (int i = 0; i < rows; ++i) scores[i] = convert<T>(x[places[i] + column * args.inner]);
    store(scores + rows, V{});
  };
  const auto write = [&](int64_t column, const T* scores) {
    for (int i = 0; i < rows; ++i) args.out.as<T>()[places[i] + column * args.inner] = scores[i];
  };
  for (int64_t label = 0; label < args.labels; ++label) {
    T slopes[kMaxPieces], scores[kBlockRows + kStep], seconds[kBlockRows + kStep];
    const T* const logs = args.log_slopes.as<T>() + label * args.pieces;
    for (int i = 0; i < args.pieces; i += kStep) {
      store(slopes + i, curve_slope(load_some<T>(logs + i, args.pieces - i)));
    }
    const auto slope = [&](int piece) { return slopes[piece]; };
    const Curve<V, decltype(slope)> curve(args, label, slope);
    read(label, scores);
    if (args.paired) {
      read(1, seconds);
      for (int i = 0; i < rows; i += kStep) {
        V a = load<V>(scores + i), b = load<V>(seconds + i);
        curve.serve(a, b);
        store(scores + i, a), store(seconds + i, b);
      }
      write(1, seconds);
    } else {
      for (int i = 0; i < rows; i += kStep) store(scores + i, curve.serve(load<V>(scores + i)));
    }
    write(label, scores);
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
