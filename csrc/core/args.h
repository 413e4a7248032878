// What Python hands to a kernel. Nothing here, or anywhere in csrc, knows about torch.
#pragma once

#include <cstddef>
#include <cstdint>

// Shared helpers are always inlined: the CPU kernels are compiled once for each instruction set,
// and the linker would be free to keep the AVX-512 copy of an outlined one.
#ifdef __CUDACC__
#define OC_INLINE __host__ __device__ __forceinline__
#else
#define OC_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define OC_UNROLL _Pragma("unroll")
#define OC_UNROLL_BY_FOUR _Pragma("unroll 4")
#define OC_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define OC_UNROLL
#define OC_UNROLL_BY_FOUR
#define OC_NO_UNROLL
#else
#define OC_UNROLL _Pragma("GCC unroll 16")
#define OC_UNROLL_BY_FOUR _Pragma("GCC unroll 4")
#define OC_NO_UNROLL _Pragma("GCC unroll 1")
#endif

// An enum whose members Python can pass by name.
#define OC_ENUM(Name, ...)               \
  enum class Name : int { __VA_ARGS__ }; \
  constexpr const char* enumerators(Name) { return #__VA_ARGS__; }

// The fields of an Args struct that Python can set by name. See core/entry.h.
#define OC_FIELDS(...)                   \
  template <class F>                     \
  auto list_fields(F f) const {          \
    return f(#__VA_ARGS__, __VA_ARGS__); \
  }

namespace oc {

constexpr int kMaxWidth = 1 << 24;

OC_ENUM(DType, kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8, kUInt16, kInt32, kInt64)

// A contiguous tensor. `data` is null when the tensor is absent or not wanted.
struct Array {
  void* data;
  DType dtype;

  template <class T>
  OC_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

// A tensor seen as (outer, width, inner). Strides count elements.
struct View : Array {
  int64_t outer_stride, class_stride, inner_stride;
};

OC_ENUM(RowKernel,
        kSort,                      // x -> out, order
        kSortBackward,              // grad, order -> out
        kCumsumUnsort,              // x (sorted), order, m -> out
        kCumsumUnsortBackward,      // grad, x (sorted), order, m -> out?, grad_m?
        kOrderPreserving,           // x, m -> out, order?
        kOrderPreservingPresorted,  // x, order, m -> out
        kOrderPreservingBackward    // grad, x, order, m -> out?, grad_m?
)

enum class Direction { kForward, kBackward };

struct Formula {
  bool square;    // the gate is d * d, not d
  bool softplus;  // slopes are softplus(m), not max(m, 0)
  bool bottom;    // the offset goes to the smallest finite logit
  // A module's masks and offset: see core/module.h. It comes with the fused kernels alone, on dense
  // rows with classes last, a row of m each, the "abs" gate and the top anchor.
  bool module;
  bool zero_top;  // a module's largest result is 0, not the largest logit
};

// `out` is the result of a forward kernel and the gradient for x of a backward one. `order` is
// int64, or narrow: a dense buffer of the narrowest type that holds an index, in a layout that
// belongs to the backend. The fused kernels take it narrow, and kSort and its backward either way.
struct RowArgs {
  RowKernel kernel;
  int64_t outer, inner;
  int width;
  bool classes_last;
  bool shared_m;  // one row of m serves every row, and grad_m is summed over them
  Formula formula;
  View x, m, order, grad, out, grad_m;
  OC_FIELDS(kernel, outer, inner, width, classes_last, shared_m, formula.square, formula.softplus,
            formula.bottom, formula.module, formula.zero_top, x, m, order, grad, out, grad_m)

  OC_INLINE int64_t rows() const { return outer * inner; }

  OC_INLINE bool fused() const { return kernel >= RowKernel::kOrderPreserving; }

  OC_INLINE bool narrow_order() const { return order.dtype != DType::kInt64; }

  OC_INLINE bool sorts() const {
    return kernel == RowKernel::kSort || kernel == RowKernel::kOrderPreserving;
  }

  OC_INLINE bool sums_grad_m() const { return shared_m && grad_m.data; }

  OC_INLINE int64_t offset(const View& view, int64_t row) const {
    if (inner == 1) return row * view.outer_stride;
    return row / inner * view.outer_stride + row % inner * view.inner_stride;
  }

  // Whether the arithmetic is float64. Then every float tensor is; otherwise none is.
  OC_INLINE bool is_double() const { return (x.data ? x : grad).dtype == DType::kFloat64; }
};

// In the structs below, a kernel runs backward if `grad` is there, and `out` is then the gradient
// for x. Only x and its gradient may have a half type.

// The classes of each row's k largest logits, in stable descending order.
struct TopArgs {
  int64_t rows;
  int width, k;
  Array x, indices;
  OC_FIELDS(rows, width, k, x, indices)
};

// Gives each row's head its heights, and the rest of the row one slope. See core/tail.h.
struct TailArgs {
  int64_t rows;
  int width, k;
  Array x, indices, heights, slope, edge, grad, out, grad_heights, grad_slope, grad_edge;
};

// Maps (outer, width, inner) logits through a table. `top` is each row's maximum. See core/table.h.
// For the kernel `temper`, `table` is the temperature's logarithm alone.
struct LookupArgs {
  int64_t outer, inner;
  int width;
  int panels, first_knot;
  double step;
  Array x, top, table, grad, out, grad_table;
  OC_FIELDS(outer, inner, width, panels, first_knot, step, x, top, table, grad, out, grad_table)

  OC_INLINE int64_t count() const { return outer * width * inner; }
};

struct Launch {
  int threads;  // CPU, and 0 on a GPU
  int device;   // CUDA
  void* stream;
  void* scratch;
  size_t scratch_bytes;
};

}  // namespace oc
