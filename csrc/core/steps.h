// For kernels that run others as their steps.
#pragma once

#include "core/number.h"

namespace oc {

OC_INLINE View dense_view(Array array, int width) { return {array, width, 1, 1}; }

OC_INLINE RowArgs dense_rows(RowKernel kernel, int64_t rows, int width) {
  RowArgs args{};
  args.kernel = kernel;
  args.outer = rows, args.inner = 1, args.width = width;
  args.classes_last = true;
  return args;
}

// Where a rank of a row's head of k lies in x. An index out of range stays inside its row.
OC_INLINE int64_t head_offset(Array indices, int width, int k, int64_t row, int rank) {
  return row * width + lesser<uint64_t>(indices.as<int64_t>()[row * k + rank], width - 1);
}

namespace OC_TARGET {

size_t run_rows(const RowArgs& args, const Launch& launch);
size_t run_top(const TopArgs& args, const Launch& launch);
size_t run_tail(const TailArgs& args, const Launch& launch);

}  // namespace OC_TARGET
}  // namespace oc
