// The gradient for one layer's weight and bias, summed over batches of rows.
//
// It is a sum of outer products of the layer's inputs and its outputs' gradients. One of the two is
// transposed, so that a vector holds neighbouring units and its sum over the rows stays in a
// register. The few units that do not fill a vector, and the bias, keep a sum in each lane.
#pragma once

#include "core/arena.h"
#include "cpu/matrix.h"

namespace oc::OC_TARGET {

template <class T>
class LayerSums {
  using V = Vec<T>;
  using B = Batch<T>;
  static constexpr int kStep = kLanes<T>;

 public:
  static constexpr int kRows = kBatchVectors * kStep;

  LayerSums() = default;

  LayerSums(Arena& arena, int inputs, int outputs)
      : inputs_(inputs),
        outputs_(outputs),
        across_inputs_(inputs % kStep * outputs <= outputs % kStep * inputs),
        down_(across_inputs_ ? outputs : inputs),
        vectors_((across_inputs_ ? inputs : outputs) / kStep),
        rest_((across_inputs_ ? inputs : outputs) % kStep),
        recent_(arena.take<V>(whole_sums() + lane_sums())),
        totals_(arena.take<double>(count())) {}

  void clear() const {
    memset(recent_, 0, (whole_sums() + lane_sums()) * sizeof(V));
    memset(totals_, 0, count() * sizeof(double));
  }

  // `spare` has room for kRows batches.
  void add(const B* input, const B* grad, B* spare) const {
    const B *const across = across_inputs_ ? input : grad, *const down =
                                                               across_inputs_ ? grad : input;
    for (int first = 0, count; first < vectors_; first += count) {
      count = ceil_div(vectors_ - first, ceil_div(vectors_ - first, kBatchVectors));
      for (int v = 0; v < count; ++v) turn(across + (first + v) * kStep, spare, v);
      add_vectors(count, spare, down, recent_ + first);
    }
    V* const lanes = recent_ + whole_sums();
    add_outer_product(across + vectors_ * kStep, rest_, down, down_, lanes);
    V* const bias = lanes + rest_ * down_;
    for (int j = 0, outputs = outputs_; j < outputs; ++j) {
      V sum = grad[j].v[0];
      OC_EACH(v, kBatchVectors - 1) sum += grad[j].v[v + 1];
      bias[j] += sum;
    }
  }

  // Moves the recent sums to float64. Call it every few dozen batches, and at the end.
  void widen() const {
    T* const whole = reinterpret_cast<T*>(recent_);
    double* const totals = totals_;
    const int size = whole_sums() * kStep;
    _Pragma("omp simd") for (int i = 0; i < size; ++i) totals[i] += whole[i], whole[i] = 0;
    V* const lanes = recent_ + whole_sums();
    for (int i = 0, count = lane_sums(); i < count; ++i) {
      totals[size + i] += reduce(std::exchange(lanes[i], V{}), Plus{})[0];
    }
  }

  void add_totals(const LayerSums& other) const {
    for (int i = 0, size = count(); i < size; ++i) totals_[i] += other.totals_[i];
  }

  // Either may be null.
  void write(T* weight, T* bias) const {
    const int whole = vectors_ * kStep, down = down_, rest = rest_;
    const double* const lanes = totals_ + whole * down;
    for (int j = 0; bias && j < outputs_; ++j) bias[j] = lanes[rest * down + j];
    const int across_stride = across_inputs_ ? 1 : inputs_,
              down_stride = across_inputs_ ? inputs_ : 1;
    for (int d = 0; weight && d < down; ++d) {
      T* const to = weight + d * down_stride;
      const double* const from = totals_ + d * whole;
      if (across_stride == 1) {
        _Pragma("omp simd") for (int a = 0; a < whole; ++a) to[a] = from[a];
      } else {
        for (int a = 0; a < whole; ++a) to[a * across_stride] = from[a];
      }
      for (int a = 0; a < rest; ++a) to[(whole + a) * across_stride] = lanes[a * down + d];
    }
  }

 private:
  int whole_sums() const { return vectors_ * down_; }
  int lane_sums() const { return rest_ * down_ + outputs_; }
  int count() const { return (inputs_ + 1) * outputs_; }

  // Puts a vector's worth of units side by side, in vector `slot` of each row.
  static void turn(const B* units, B* rows, int slot) {
    for (int v = 0; v < kBatchVectors; ++v) {
      V square[kStep];
      OC_EACH(i, kStep) square[i] = units[i].v[v];
      transpose(square);
      OC_EACH(i, kStep) rows[v * kStep + i].v[slot] = square[i];
    }
  }

  template <int kVectors = kBatchVectors>
  void add_vectors(int count, const B* rows, const B* down, V* sums) const {
    if constexpr (kVectors > 1) {
      if (count < kVectors) return add_vectors<kVectors - 1>(count, rows, down, sums);
    }
    add_block<kVectors, (kVectors > 1 ? 1 : 2) * kProductRows>(rows, down, sums, 0);
  }

  // Takes kUnits of `down` at a time, from `unit` on.
  template <int kVectors, int kUnits>
  OC_INLINE void add_block(const B* rows, const B* down, V* sums, int unit) const {
    const int pitch = vectors_;
    for (; unit + kUnits <= down_; unit += kUnits) {
      V held[kUnits][kVectors] = {};
      const T* const factors = reinterpret_cast<const T*>(down + unit);
      OC_NO_UNROLL
      for (int row = 0; row < kRows; ++row) {
        OC_EACH(u, kUnits) {
          OC_EACH(v, kVectors) held[u][v] += rows[row].v[v] * factors[u * kRows + row];
        }
      }
      OC_EACH(u, kUnits) { OC_EACH(v, kVectors) sums[(unit + u) * pitch + v] += held[u][v]; }
    }
    if constexpr (kUnits > 1) add_block<kVectors, kUnits / 2>(rows, down, sums, unit);
  }

  int inputs_, outputs_;
  bool across_inputs_;  // whether the inputs are the side that is transposed
  int down_;            // units of the other side
  int vectors_, rest_;  // of the transposed side: whole vectors, and the units left over
  V* recent_;
  double* totals_;
};

}  // namespace oc::OC_TARGET
