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
#elif defined(__CUDACC__)
#define OC_UNROLL
#else
#define OC_UNROLL _Pragma("GCC unroll 16")
#endif

namespace oc {

constexpr int kMaxWidth = 1 << 24;

// The order matches _DTYPES in order_calib/backends.py.
enum class DType : int { kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8, kUInt16, kInt32, kInt64 };

// A tensor seen as (outer, width, inner). Strides count elements, and `data` is null when the
// tensor is absent or not wanted.
struct View {
  void* data;
  DType dtype;
  int64_t outer_stride, class_stride, inner_stride;
};

enum class RowKernel : int {
  kSort,                     // x -> out, order
  kSortBackward,             // grad, order -> out
  kCumsumUnsort,             // x (sorted), order, m -> out
  kCumsumUnsortBackward,     // grad, x (sorted), order, m -> out?, grad_m?
  kOrderPreserving,          // x, m -> out, order?
  kOrderPreservingBackward,  // grad, x, order, m -> out?, grad_m?
};

enum class Direction { kForward, kBackward };

struct Formula {
  bool square;    // the gate is d * d, not d
  bool softplus;  // slopes are softplus(m), not max(m, 0)
  bool bottom;    // the offset goes to the smallest finite logit
};

// `out` is the result of a forward kernel and the gradient for x of a backward one. `order` is
// int64, except between the two fused kernels: there it is a dense buffer of the narrowest type
// that holds an index, in a layout that belongs to the backend.
struct RowArgs {
  RowKernel kernel;
  int64_t outer, inner;
  int width;
  bool classes_last;
  bool shared_m;  // one row of m serves every row, and grad_m is summed over them
  Formula formula;
  View x, m, order, grad, out, grad_m;

  OC_INLINE int64_t rows() const { return outer * inner; }

  OC_INLINE bool fused() const { return kernel >= RowKernel::kOrderPreserving; }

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

struct Launch {
  int threads;  // CPU
  int device;   // CUDA
  void* stream;
  void* scratch;
  size_t scratch_bytes;
};

// One backend. Each entry returns the bytes of scratch that it needs, and runs only if the launch
// brings that many.
struct Kernels {
  size_t (*rows)(const RowArgs&, const Launch&);
};

}  // namespace oc
