// The tail of a row whose head has been sorted: one line, down from the head's last point.
#pragma once

#include "core/weak_order.h"

namespace oc {

template <class T>
struct Tail {
  OC_INLINE Tail(const TailArgs& args, int64_t row)
      : indices(args.indices.as<int64_t>() + row * args.k),
        heights(args.heights.as<T>() + row * args.k),
        width(args.width),
        edge_class(head_class(args.k - 1)),
        base(heights[args.k - 1]),
        slope(args.slope.as<T>()[row]),
        edge(args.edge.as<T>()[row]),
        mask_top(mask_ceiling(line(kMaskLevel<T>), heights[0])) {}

  OC_INLINE int head_class(int rank) const {
    return static_cast<int>(lesser<uint64_t>(indices[rank], width - 1));
  }

  // A tie with the edge is in the tail if its class is later, as in the stable order.
  template <class V>
  OC_INLINE auto holds(V x, V at) const {
    return (x < edge) | ((x == edge) & (at > static_cast<T>(edge_class)));
  }

  template <class V>
  OC_INLINE V gap(V x) const {
    return lesser(edge - x, splat<V>(kLargest<V>));
  }

  // A spoiled head has NaN heights, which `lesser` passes on to the whole tail.
  template <class V>
  OC_INLINE V result(V x) const {
    return x > kMaskLevel<V> ? line(x) : lesser(x, splat<V>(mask_top));
  }

  // Writes the gradients that need the tail's sums of grad and of grad * gap.
  OC_INLINE void finish_backward(const TailArgs& args, int64_t row, int rank, double sum,
                                 double moment) const {
    const int64_t at = row * width + head_class(rank);
    const bool last = rank == args.k - 1;
    args.grad_heights.as<T>()[row * args.k + rank] = args.grad.as<T>()[at] + (last ? sum : 0);
    if (!last) return;
    args.grad_slope.as<T>()[row] = -moment;
    args.grad_edge.as<T>()[row] = -sum * slope;
  }

  const int64_t* indices;
  const T* heights;
  int width, edge_class;
  T base, slope, edge, mask_top;

 private:
  template <class V>
  OC_INLINE V line(V x) const {
    return x < edge ? lesser(multiply_add(gap(x), splat<V>(-slope), splat<V>(base)),
                             splat<V>(just_under(base)))
                    : splat<V>(base);
  }
};

}  // namespace oc
