// Corrects a slab of calibrated logits in place, and takes their softmax if that is asked for.
#pragma once

#include "core/arena.h"
#include "core/correction.h"
#include "cpu/dense.h"
#include "cpu/layout.h"

namespace oc::OC_TARGET {

template <class L>
class Corrector {
  using T = typename L::T;
  using V = typename L::V;
  static constexpr int kRows = L::kRows, kStep = kLanes<T>;
  // Rows of the matrix whose sums a Tile keeps in registers.
  static constexpr int kBlock = 8;

 public:
  Corrector(Arena& arena, const ServeRowsArgs& args)
      : args_(args), count_(args.corrects() ? args.width * kRows : 0) {
    const size_t room = args.bias.data ? count_ + kBlock * kStep : 0;
    evidence_ = arena.take<T>(room), mixed_ = arena.take<T>(room);
  }

  // The slab needs no padding.
  void operator()(T* slab) const {
    const Correction<T> correction(args_);
    if (correction.has_stage()) {
      const V total = masses(slab, evidence_, [](V v) { return Correction<T>::floored(v); });
      for (int i = 0; i < count_; i += kStep) {
        store(evidence_ + i, correction.evidence(load<V>(evidence_ + i), total));
      }
      if (args_.mixing.data) mix();
    }
    for (int i = 0; i < count_; i += kStep) {
      const auto own = [&](const Array& array) OC_INLINED {
        return kRows == 1 ? load_some<T>(array.as<T>() + i, count_ - i)
                          : splat<V>(array.as<T>()[i / kRows]);
      };
      const V evidence = correction.has_stage() ? load<V>(evidence_ + i) : V{};
      const V mixed = args_.mixing.data ? load<V>(mixed_ + i) : V{};
      store_some(slab + i, count_ - i, correction.result(at(slab, i), evidence, mixed, own));
    }
    if (!args_.as_probabilities) return;
    const V share = T(1) / masses(slab, slab, [](V v) { return v; });
    for (int i = 0; i < count_; i += kStep) store_some(slab + i, count_ - i, at(slab, i) * share);
  }

 private:
  OC_INLINE V at(const T* slab, int i) const {
    return kRows == 1 ? load_some<T>(slab + i, count_ - i, -kInfinity<T>) : load<V>(slab + i);
  }

  // Writes the exponential of each logit less its row's largest, and returns their total.
  template <class Read>
  V masses(const T* slab, T* to, Read read) const {
    V top = splat<V>(-kInfinity<T>), lost{}, total{};
    for (int i = 0; i < count_; i += kStep) top = greater(read(at(slab, i)), top);
    top = L::over_row(top, Max{});
    for (int i = 0; i < count_; i += kStep) {
      const V mass = exp_negative(read(at(slab, i)) - top);
      store_some(to + i, count_ - i, mass);
      // Kahan's sum, since a row may be very wide.
      const V term = mass - lost, sum = total + term;
      lost = (sum - total) - term, total = sum;
    }
    return L::over_row(total, Plus{});
  }

  void mix() const {
    const size_t width = args_.width;
    const T* const matrix = args_.mixing.as<T>();
    if constexpr (kRows == 1) {
      for (size_t k = 0; k < width; ++k) {
        T sum = 0;
        _Pragma("omp simd reduction(+ : sum)") for (size_t j = 0; j < width; ++j) {
          sum += matrix[k * width + j] * evidence_[j];
        }
        mixed_[k] = sum;
      }
    } else {
      for (size_t first = 0; first < width; first += kBlock) {
        const T* rows[kBlock];
        V sums[kBlock] = {};
        OC_EACH(k, kBlock) rows[k] = matrix + lesser<size_t>(first + k, width - 1) * width;
        for (size_t j = 0; j < width; ++j) {
          const V evidence = load<V>(evidence_ + j * kRows);
          OC_EACH(k, kBlock) sums[k] = multiply_add(evidence, splat<V>(rows[k][j]), sums[k]);
        }
        OC_EACH(k, kBlock) store(mixed_ + (first + k) * kRows, sums[k]);
      }
    }
  }

  const ServeRowsArgs& args_;
  int count_;
  T *evidence_, *mixed_;
};

}  // namespace oc::OC_TARGET
