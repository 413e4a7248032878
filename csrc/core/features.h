// A module's first call: what its network sees of each row. Each backend supplies `fill_masks`.
#pragma once

#include "core/half.h"
#include "core/module.h"
#include "core/steps.h"

namespace oc {

// The features are the row by class if `ranks` is 0, and else its `ranks` largest logits in order.
// For a head, `order` holds their classes. For a whole row it is the order that RowArgs describes.
//
// The backward pass adds to `out`. For a sorted row it needs `spare`, in the shape of `grad`.
struct FeatureArgs {
  int64_t rows;
  int width, ranks;
  Array x, order, grad, spare, out;
  OC_FIELDS(rows, width, ranks, x, order, grad, spare, out)

  OC_INLINE int count() const { return ranks ? ranks : width; }

  // Where feature i of a row comes from, in x. Only a head is read through its order.
  OC_INLINE int64_t source(int64_t row, int i) const {
    return ranks ? head_offset(order, width, ranks, row, i) : row * width + i;
  }
};

namespace OC_TARGET {

// Applies `feature` or adds `feature_grad`, to a head or to rows by class. `out` may be x.
void fill_masks(const FeatureArgs& args, const Launch& launch);

inline size_t run_features(const FeatureArgs& given, const Launch& launch) {
  FeatureArgs args = given;
  size_t needed = 0;
  if (args.ranks == args.width) {
    RowArgs rows = dense_rows(args.grad.data ? RowKernel::kSortBackward : RowKernel::kSort,
                              args.rows, args.width);
    rows.order = dense_view(args.order, args.width);
    if (args.grad.data) {
      rows.grad = dense_view(args.grad, args.width);
      rows.out = dense_view(args.grad = args.spare, args.width);
    } else {
      rows.x = dense_view(args.x, args.width);
      rows.out = dense_view(args.x = args.out, args.width);
    }
    args.ranks = 0;
    needed = run_rows(rows, launch);
  } else if (args.ranks && !args.grad.data) {
    needed = run_top({args.rows, args.width, args.ranks, args.x, args.order}, launch);
  }
  if (needed <= launch.scratch_bytes) fill_masks(args, launch);
  return needed;
}

}  // namespace OC_TARGET
}  // namespace oc
