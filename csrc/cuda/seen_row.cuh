#pragma once

#include "core/serving.h"
#include "cuda/rows.cuh"

namespace oc::cuda {

// A sorted row of scores, as RankSlopes reads it.
template <class L, class T = typename L::Value>
struct SeenRow {
  OC_DEVICE T logit(int rank) const { return Reading<T>(args).logit(row.logit(rank)); }
  static OC_DEVICE bool any(bool flag) { return flag; }

  OC_DEVICE void own(int rank, int column, T (&weights)[4]) const {
    const int index = head ? head[rank] : row.buffers.order[row.start + L::place(rank)];
    const T* const record = args.class_weights.as<T>() + index * kClassWeights + column;
    OC_UNROLL
    for (int i = 0; i < 4; ++i) weights[i] = record[i];
  }

  const ServeRowsArgs& args;
  const SharedRow<L>& row;
  const int64_t* head;  // its classes, if the row is one
};

}  // namespace oc::cuda
