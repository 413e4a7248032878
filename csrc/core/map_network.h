// A whole module as one kernel: the sort, its network, the walk and the unsort.
//
// The network is a ReLU perceptron from a row's features (see core/module.h) to its slopes. Its
// values lie in levels: level 0 holds the features, and layer l makes level l + 1 from level l. The
// last output of the last layer has no gap below it, so it is left out, and its gradient is zero.
#pragma once

#include "core/module.h"

namespace oc {

constexpr int kMaxLayers = 4;

// What goes from the forward pass to the backward one is laid out by the backend, in as many bytes
// as it asks for each this many rows.
constexpr int kKeptRows = 128;

// The kernel runs backward if `grad` is there. A gradient that is not wanted is absent. A question
// has no tensors, and gives the type of x in `dtype`.
struct MapNetworkArgs : RowArgs {
  bool sees_sorted;            // or the network sees the row by class
  int hidden[kMaxLayers - 1];  // widths, and 0 after the last
  DType dtype;
  Array parameters[2 * kMaxLayers], grad_parameters[2 * kMaxLayers];  // each weight, then its bias
  Array kept;
  OC_FIELDS(outer, inner, width, formula.zero_top, sees_sorted, hidden, dtype, x, parameters, kept,
            grad, out, grad_parameters)

  OC_INLINE Formula module_formula() const { return {false, true, false, true, formula.zero_top}; }

  OC_INLINE bool sums_parameters() const {
    bool any = false;
    for (const Array& grad : grad_parameters) any |= grad.data != nullptr;
    return any;
  }
};

struct Levels {
  OC_INLINE explicit Levels(const MapNetworkArgs& args) {
    size[0] = args.width;
    for (; layers < kMaxLayers && args.hidden[layers - 1]; ++layers) {
      size[layers] = args.hidden[layers - 1];
    }
    size[layers] = args.width - 1;
    for (int level = 0; level <= layers; ++level) start[level + 1] = start[level] + size[level];
  }

  OC_INLINE int units() const { return start[layers + 1]; }
  OC_INLINE int kept_units() const { return start[layers] - size[0]; }
  OC_INLINE int products() const {
    int count = 0;
    for (int l = 0; l < layers; ++l) count += size[l] * size[l + 1];
    return count;
  }

  OC_INLINE int widest_hidden() const {
    int widest = 0;
    for (int level = 1; level < layers; ++level) widest = greater(widest, size[level]);
    return widest;
  }

  int layers = 1;
  int size[kMaxLayers + 1] = {}, start[kMaxLayers + 2] = {};
};

static inline size_t kept_rows(const MapNetworkArgs&) { return kKeptRows; }

}  // namespace oc
