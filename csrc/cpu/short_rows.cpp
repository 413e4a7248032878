// Each loop here is one stage for every class of the tile, and is unrolled. So the processor always
// has independent work at hand, which one long chain of stages for each class would not give it.
#include "cpu/short_rows.h"

#include "core/module.h"
#include "cpu/records.h"
#include "cpu/sort_tile.h"
#include "cpu/tuning.h"
#include "cpu/walk.h"

#define OC_EACH_STEP(i) OC_UNROLL for (int i = 1; i < kWidth; ++i)

namespace oc::OC_TARGET {
namespace {

using L = Tile<float>;
using V = L::V;
using Index = L::Index;
constexpr int kRows = L::kRows;

template <int kWidth>
class ShortTile {
  // Transposes go by fours.
  using Values = V[(kWidth + 3) / 4 * 4];
  using Order = Index[kWidth];
  using Slopes = Activated<V>[kWidth];

 public:
  static bool forward(const RowArgs& args, int64_t row) {
    const int64_t at = row * kWidth;
    const Formula f = args.formula;
    Values x, y, m, heights, out;
    Order order;
    read(args.x, at, x);
    if (has_masks(f, x)) return false;
    args.sorts() ? sort(x, order) : read_order(args.order, at, order);
    gather(x, order, y);
    // Logits that differ only in the bits that a word drops may be swapped.
    Index disorder{};
    OC_EACH_STEP(i) disorder |= ~(y[i - 1] >= y[i]);
    if (any(disorder)) return false;

    if (args.m.data) {
      read(args.m, at, m);
      if (f.module) m[kWidth - 1] = module_offset(f, y[0]);
      if (!walk(f, y, m, heights)) return false;
      if (f.zero_top) OC_EACH(i, kWidth) heights[i] = with_zero_top(f, y[i], y[0], heights[i]);
      scatter(heights, order, out);
    } else {
      OC_EACH(i, kWidth) out[i] = y[i];
    }
    if (args.sorts() && args.order.data) write_order(args.order, at, order);
    write(args.out, at, out);
    return true;
  }

  static bool backward(const RowArgs& args, int64_t row) {
    const int64_t at = row * kWidth;
    const Formula f = args.formula;
    Values x, y, m, grad, by_rank, out;
    Order order;
    read_order(args.order, at, order);
    if (args.m.data) {
      read(args.x, at, x);
      if (has_masks(f, x)) return false;
      gather(x, order, y);
      read(args.m, at, m);
      if (f.module) m[kWidth - 1] = V{};
      if (!is_regular(y, m)) return false;
      read(args.grad, at, grad);
      gather(grad, order, by_rank);
      walk_back(f, y, m, by_rank);
      if (args.grad_m.data) write(args.grad_m, at, m);
    } else {
      read(args.grad, at, by_rank);
    }
    if (!args.out.data) return true;
    scatter(by_rank, order, out);
    write(args.out, at, out);
    return true;
  }

 private:
  static OC_INLINE void fetch_ahead(const float* tile) {
    constexpr size_t kBytes = kWidth * sizeof(V);
    fetch_lines(tile, kTilesAhead * kBytes, kBytes);
  }

  static OC_INLINE void read(const View& view, int64_t at, Values& to) {
    const float* const tile = view.as<float>() + at;
    fetch_ahead(tile);
    OC_UNROLL
    for (int i = 0; i < kWidth; i += 4) {
      V four[4];
      load_records([=](int lane) { return tile + lane * kWidth + i; }, four);
      OC_UNROLL
      for (int k = 0; k < 4; ++k) to[i + k] = four[k];
    }
  }

  // The last four classes spill into the start of each next row, so they go first.
  static OC_INLINE void write(const View& view, int64_t at, const Values& from) {
    float* const tile = view.as<float>() + at;
    fetch_ahead(tile);
    OC_UNROLL
    for (int i = (kWidth - 1) / 4 * 4; i >= 0; i -= 4) {
      V four[4];
      OC_UNROLL
      for (int k = 0; k < 4; ++k) four[k] = from[lesser(i + k, kWidth - 1)];
      store_records([=](int lane) { return tile + lane * kWidth + i; }, four);
    }
  }

  static OC_INLINE void read_order(const View& view, int64_t at, Order& order) {
    OC_EACH(i, kWidth) order[i] = load_bytes(view.as<uint8_t>() + at + i * kRows);
  }

  static OC_INLINE void write_order(const View& view, int64_t at, const Order& order) {
    OC_EACH(i, kWidth) store_bytes(view.as<uint8_t>() + at + i * kRows, order[i]);
  }

  static OC_INLINE bool has_masks(Formula f, const Values& x) {
    V lowest = x[0];
    OC_EACH_STEP(i) lowest = Min{}(x[i], lowest);
    return any(lowest <= (f.module ? kMaskLevel<V> : -kInfinity<V>));
  }

  // A sum is below infinity only if each of its terms is.
  static OC_INLINE bool is_regular(const Values& y, const Values& m) {
    V sum = y[0] - y[kWidth - 1];
    OC_EACH(i, kWidth) sum += y[i] + m[i];
    return !any(spoils_row(sum));
  }

  static OC_INLINE void sort(const Values& x, Order& order) {
    constexpr int kCount = kWidth > 8 ? 16 : kWidth > 4 ? 8 : kWidth > 2 ? 4 : 2;
    V words[kCount];
    OC_EACH(i, kWidth) words[i] = tile_word(x[i], i, kCount);
    sort_registers<0, kCount, Exchange, kWidth>(words);
    OC_EACH(i, kWidth) order[i] = bit_cast<Index>(words[i]) & (kCount - 1);
  }

  static OC_INLINE void gather(const Values& from, const Order& order, Values& to) {
    OC_EACH(i, kWidth) to[i] = pick<kWidth, V>(reinterpret_cast<const float*>(from), order[i]);
  }

  // A class that no other rank names has the first.
  static OC_INLINE void scatter(const Values& from, const Order& order, Values& to) {
    OC_EACH(c, kWidth) to[c] = from[0];
    OC_EACH_STEP(i) { OC_EACH(c, kWidth) to[c] = order[i] == c ? from[i] : to[c]; }
  }

  // slopes[i] belongs to the step that reaches rank i.
  static OC_INLINE void find_slopes(Formula f, const Values& m, Slopes& slopes) {
    V shifted[kWidth] = {};
    OC_EACH_STEP(i) shifted[i] = m[i - 1];
    if (f.module) OC_EACH_STEP(i) shifted[i] = centred(f, shifted[i]);
    activate(f, shifted, slopes);
  }

  // Returns whether the heights need no repair.
  static OC_INLINE bool walk(Formula f, const Values& y, const Values& m, Values& heights) {
    if (!is_regular(y, m)) return false;
    Slopes slopes;
    find_slopes(f, m, slopes);
    OC_EACH_STEP(i) heights[i] = -Step<V, true>({}, y[i - 1], y[i], slopes[i]).drop();
    heights[0] = first_height({}, m[kWidth - 1]);
    RunningSum<L, Direction::kForward> sum(heights[0]);
    OC_EACH_STEP(i) heights[i] = sum.add(heights[i]);
    OC_EACH(i, kWidth) heights[i] = on_ladder(heights[i]);
    Index merged = is_masked(heights[kWidth - 1]);
    OC_EACH_STEP(i) merged |= (heights[i] == heights[i - 1]) & (y[i] != y[i - 1]);
    return !any(merged);
  }

  // `m` and `grad` are replaced by the gradients for m and for y.
  static OC_INLINE void walk_back(Formula f, const Values& y, Values& m, Values& grad) {
    Slopes slopes;
    find_slopes(f, m, slopes);
    RunningSum<L, Direction::kBackward> sum(V{});
    OC_EACH(i, kWidth) grad[kWidth - 1 - i] = sum.add(grad[kWidth - 1 - i]);
    const V total = grad[0];
    grad[0] = V{};
    OC_EACH_STEP(i) {
      const Step<V, true> step({}, y[i - 1], y[i], slopes[i]);
      m[i - 1] = step.grad_m(grad[i]);
      grad[i] = rounded(step.pull(grad[i]));
      grad[i - 1] -= grad[i];
    }
    m[kWidth - 1] = f.module ? V{} : total;
    if (f.module && !f.zero_top) grad[0] += total;
  }
};

template <int kWidth>
ShortCut of_width(const RowArgs& args) {
  if constexpr (kWidth >= 2) {
    if (args.width != kWidth) return of_width<kWidth - 1>(args);
    return args.grad.data ? ShortTile<kWidth>::backward : ShortTile<kWidth>::forward;
  }
  return nullptr;
}

}  // namespace

ShortCut find_short_cut(const RowArgs& args) {
  for (const View* view : {&args.x, &args.m, &args.grad, &args.out, &args.grad_m}) {
    const bool dense = view->class_stride == 1 && view->outer_stride == args.width;
    if (view->data && !(dense && view->dtype == DType::kFloat32)) return nullptr;
  }
  const bool bytes = !args.order.data || args.order.dtype == DType::kUInt8;
  if (!bytes || args.inner > 1 || args.formula.square || args.formula.bottom) return nullptr;
  return of_width<short_cut_width(kRows)>(args);
}

}  // namespace oc::OC_TARGET
