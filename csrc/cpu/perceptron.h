// A module's network (see core/map_network.h) over a batch of rows, one in each lane.
#pragma once

#include "core/integrand.h"
#include "core/map_network.h"
#include "cpu/layer_sums.h"
#include "cpu/stream.h"

namespace oc::OC_TARGET {

// Sorting one element takes about as long as this many of the network's multiplications.
constexpr int kProductsAnElement = 64;

// What the network sees in place of a mask, for each row of a tile.
template <class T>
Vec<T> lowest_feature(const T* logits, int size) {
  Vec<T> lowest = splat<Vec<T>>(-kMaskLevel<T>);
  for (int i = 0; i < size; i += kLanes<T>)
    lowest = Min{}(bounded(load<Vec<T>>(logits + i)), lowest);
  return lowest;
}

template <class T>
class Perceptron {
  using B = Batch<T>;

 public:
  static constexpr int kRows = LayerSums<T>::kRows;

  Perceptron(Arena& arena, const MapNetworkArgs& args)
      : args_(args), levels_(args), values_(arena.take<B>(levels_.units())) {
    if (!args.sums_parameters()) return;
    spare_ = arena.take<B>(kRows);
    for (int l = 0; l < levels_.layers; ++l) {
      sums_[l] = LayerSums<T>(arena, levels_.size[l], levels_.size[l + 1]);
    }
  }

  // Moves on to the batch of `rows` rows from `first_row` on.
  void seek(int64_t first_row, int rows) {
    rows_ = rows;
    if (args_.kept.data) kept_ = args_.kept.as<T>() + first_row * levels_.kept_units();
  }

  B* features() const { return values_; }
  B* slopes() const { return level(levels_.layers); }

  void find_hidden() const {
    for (int l = 0; l < levels_.layers - 1; ++l) apply<true>(l);
  }

  void find_slopes() const { apply<false>(levels_.layers - 1); }

  // Moves the hidden levels to or from `kept`.
  template <bool kWrite>
  void transfer_kept() const {
    const int units = levels_.kept_units(), rows = rows_;
    T* const kept = kept_;
    B* const own = level(1);
    const auto move = [](T* saved, B* batch, size_t bytes) {
      kWrite ? memcpy(saved, batch, bytes) : memcpy(batch, saved, bytes);
    };
    if (rows == kRows) {
      move(kept, own, units * sizeof(B));
      return;
    }
    if (!kWrite) memset(own, 0, units * sizeof(B));
    for (int i = 0; i < units; ++i) move(kept + i * rows, own + i, rows * sizeof(T));
  }

  // From the gradient that has replaced the slopes, replaces each earlier level by its own.
  void backpropagate() const {
    for (int l = levels_.layers - 1; l >= 0; --l) {
      if (spare_) sums_[l].add(level(l), level(l + 1), spare_);
      if (l > 0) {
        pull_back<true>(l);
      } else if (args_.out.data) {
        pull_back<false>(l);
      }
    }
  }

  void clear_sums() const {
    for (int l = 0; spare_ && l < levels_.layers; ++l) sums_[l].clear();
  }

  void widen_sums() const {
    for (int l = 0; spare_ && l < levels_.layers; ++l) sums_[l].widen();
  }

  void add_sums(const Perceptron& other) const {
    for (int l = 0; l < levels_.layers; ++l) sums_[l].add_totals(other.sums_[l]);
  }

  void write_sums() const {
    const int last = levels_.layers - 1, inputs = levels_.size[last], unused = args_.width - 1;
    for (int l = 0; l <= last; ++l) {
      sums_[l].write(args_.grad_parameters[2 * l].as<T>(),
                     args_.grad_parameters[2 * l + 1].as<T>());
    }
    if (T* weight = args_.grad_parameters[2 * last].as<T>()) {
      memset(weight + unused * inputs, 0, inputs * sizeof(T));
    }
    if (T* bias = args_.grad_parameters[2 * last + 1].as<T>()) bias[unused] = 0;
  }

 private:
  B* level(int index) const { return values_ + levels_.start[index]; }

  // Where the next batch keeps a hidden level. The products have time to fetch that.
  Stream ahead(int index) const {
    if (!kept_) return {};
    const size_t units = levels_.kept_units() + levels_.start[index] - levels_.size[0];
    return {reinterpret_cast<uintptr_t>(kept_) + units * sizeof(B), sizeof(Vec<T>)};
  }

  Matrix<T> weight(int l) const {
    return {args_.parameters[2 * l].as<T>(), levels_.size[l + 1], levels_.size[l], levels_.size[l],
            1};
  }

  template <bool kRelu>
  OC_OUTLINE void apply(int l) const {
    const T* const bias = args_.parameters[2 * l + 1].as<T>();
    B* const out = level(l + 1);
    Stream next = ahead(l + 1);
    multiply(weight(l), level(l), [=, &next](int j, const B& sum) OC_INLINED {
      if (kRelu) OC_EACH(v, kBatchVectors) next.fetch();
      const T b = bias[j];
      OC_EACH(v, kBatchVectors) out[j].v[v] = kRelu ? Relu::value(sum.v[v] + b) : sum.v[v] + b;
    });
  }

  template <bool kRelu>
  OC_OUTLINE void pull_back(int l) const {
    B* const in = level(l);
    Stream next = ahead(l);
    multiply(weight(l).transposed(), level(l + 1), [=, &next](int i, const B& sum) OC_INLINED {
      if (kRelu) OC_EACH(v, kBatchVectors) next.fetch();
      OC_EACH(v, kBatchVectors)
      in[i].v[v] = kRelu ? Relu::backward(in[i].v[v], sum.v[v]) : sum.v[v];
    });
  }

  const MapNetworkArgs& args_;
  Levels levels_;
  B *values_, *spare_ = nullptr;
  LayerSums<T> sums_[kMaxLayers];
  T* kept_ = nullptr;
  int rows_ = 0;
};

}  // namespace oc::OC_TARGET
