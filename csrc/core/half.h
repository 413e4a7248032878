// Conversions between the types that tensors hold and the types that kernels compute in.
#pragma once

#include "core/number.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace oc {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

OC_INLINE int element_size(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kUInt8 ? 1 : 2;
}

OC_INLINE float decode(BFloat16 h) { return bit_cast<float>(uint32_t{h.bits} << 16); }

OC_INLINE float decode(Float16 h) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(h.bits));
#else
  const int32_t rest = h.bits & 0x7fff;
  const int32_t normal = (rest << 13) + ((rest >= 0x7c00 ? 224 : 112) << 23);
  const int32_t tiny = bit_cast<int32_t>(static_cast<float>(rest) * 0x1p-24f);
  return bit_cast<float>((rest < 0x400 ? tiny : normal) | (uint32_t{h.bits} & 0x8000) << 16);
#endif
}

// Both round to nearest, ties to even.
OC_INLINE BFloat16 to_bfloat16(float v) {
  const uint32_t bits = bit_cast<uint32_t>(v);
  return {static_cast<uint16_t>(v != v ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

OC_INLINE Float16 to_float16(float v) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(v))};
#else
  const int32_t rest = magnitude_bits(v);
  const int32_t normal = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as float16's denormals are, so the sum rounds for us.
  const int32_t tiny = bit_cast<int32_t>(magnitude(v) + 0.5f) - (126 << 23);
  const int32_t number = rest < (113 << 23) ? tiny : lesser(normal, 0x7c00);
  const uint32_t sign = bit_cast<uint32_t>(v) >> 16 & 0x8000;
  return {static_cast<uint16_t>((rest > 0x7f800000 ? 0x7e00 : number) | sign)};
#endif
}

template <class To, class From>
OC_INLINE To convert(From v) {
  if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(static_cast<float>(v));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(static_cast<float>(v));
  } else if constexpr (std::is_class_v<From>) {
    return decode(v);
  } else if constexpr (std::is_same_v<From, int64_t>) {
    // A user's index: one that is far out of range must not wrap back into it.
    return static_cast<To>(lesser<uint64_t>(v, kMaxWidth));
  } else {
    return static_cast<To>(v);
  }
}

// Calls f with the tensor's data as a typed pointer. T is the type that the kernel works in: float
// and double for values, int32_t for indices.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class T, class F>
OC_INLINE void visit(const Array& view, F f) {
  if constexpr (std::is_same_v<T, double>) {
    f(static_cast<double*>(view.data));
  } else if constexpr (std::is_same_v<T, int32_t>) {
    f(static_cast<int64_t*>(view.data));
  } else if (view.dtype == DType::kFloat32) {
    f(static_cast<float*>(view.data));
  } else if (view.dtype == DType::kFloat16) {
    f(static_cast<Float16*>(view.data));
  } else {
    f(static_cast<BFloat16*>(view.data));
  }
}

// The same for an order of any type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
OC_INLINE void visit_order(const Array& view, F f) {
  if (view.dtype == DType::kUInt8) {
    f(static_cast<uint8_t*>(view.data));
  } else if (view.dtype == DType::kUInt16) {
    f(static_cast<uint16_t*>(view.data));
  } else if (view.dtype == DType::kInt32) {
    f(static_cast<uint32_t*>(view.data));
  } else {
    f(static_cast<int64_t*>(view.data));
  }
}

template <class Stored, class T>
OC_INLINE void put(Stored* to, T value) {
  *to = convert<Stored>(value);
}

}  // namespace oc
