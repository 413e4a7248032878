// Vectors of the instruction set that this file is being compiled for. The build names it in
// OC_TARGET, and all CPU kernels live in that namespace. Intrinsics appear only here, and only
// where compilers do badly with the portable form that follows them.
#pragma once

#include <utility>

#include "core/number.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

// For a lambda, what OC_INLINE is for a function.
#define OC_INLINED __attribute__((always_inline))
// A loop that needs all the registers does better as a function of its own.
#define OC_OUTLINE __attribute__((noinline))
// An unrolled loop over vectors that are meant to stay in registers.
#define OC_EACH(i, count) OC_UNROLL for (int i = 0; i < (count); ++i)

namespace oc::OC_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::Type;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Lane<V>);

template <class V>
OC_INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
OC_INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}

template <class To, class V>
OC_INLINE auto cast(V v) {
  return __builtin_convertvector(v, Vec<To, kLanesOf<V>>);
}

template <class V, int... i>
OC_INLINE V iota(std::integer_sequence<int, i...>) {
  return V{i...};
}

template <class V>
OC_INLINE V iota() {
  return iota<V>(std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <class Pattern, class V, int... i>
OC_INLINE V shuffle(V a, V b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(i, sizeof...(i))...);
#else
  return __builtin_shuffle(a, b, Bits<V>{Pattern::source(i, sizeof...(i))...});
#endif
}

// Lane i of the result is lane Pattern::source(i, lanes) of a followed by b.
template <class Pattern, class V>
OC_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <int kMask>
struct Xor {
  static constexpr int source(int i, int) { return i ^ kMask; }
};

// Takes b's lane wherever the lane number has kBit set.
template <int kBit>
struct Blend {
  static constexpr int source(int i, int n) { return i & kBit ? n + i : i; }
};

template <int kStart>
struct Window {
  static constexpr int source(int i, int) { return kStart + i; }
};

template <int kLane>
struct Broadcast {
  static constexpr int source(int, int) { return kLane; }
};

template <int kHalf>
struct Zip {
  static constexpr int source(int i, int n) { return kHalf * n / 2 + i / 2 + i % 2 * n; }
};

template <int kParity>
struct Unzip {
  static constexpr int source(int i, int) { return 2 * i + kParity; }
};

// Leaves op over all lanes in every lane.
template <int kDistance = 1, class V, class Op>
OC_INLINE V reduce(V v, Op op) {
  if constexpr (kDistance < kLanesOf<V>) {
    return reduce<2 * kDistance>(op(v, shuffle<Xor<kDistance>>(v, v)), op);
  } else {
    return v;
  }
}

struct Min {
  template <class V>
  OC_INLINE V operator()(V a, V b) const {
#ifdef __AVX512F__
    if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_min_ps(0xffff, a, b);
#endif
#ifdef __AVX2__
    if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_min_ps(a, b);
#endif
#ifdef __SSE2__
    if constexpr (std::is_same_v<V, Vec<float, 4>>) return _mm_min_ps(a, b);
#endif
    return lesser(a, b);
  }
};

struct Max {
  template <class V>
  OC_INLINE V operator()(V a, V b) const {
#ifdef __AVX512F__
    if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_max_ps(0xffff, a, b);
#endif
#ifdef __AVX2__
    if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_max_ps(a, b);
#endif
#ifdef __SSE2__
    if constexpr (std::is_same_v<V, Vec<float, 4>>) return _mm_max_ps(a, b);
#endif
    return greater(a, b);
  }
};

// Whether a comparison of full vectors holds in any lane.
template <class M>
OC_INLINE bool any(M mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(bit_cast<__m256i>(mask));
#elif defined(__SSE2__)
  return _mm_movemask_epi8(bit_cast<__m128i>(mask));
#else
  return reduce(mask, Min{})[0];
#endif
}

// Keeps a product from being fused with the sum that takes it.
template <class V>
OC_INLINE V rounded(V product) {
#ifdef __SSE2__
  asm("" : "+v"(product));
#endif
  return product;
}

// A byte for each lane.
OC_INLINE Vec<int32_t> load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return bit_cast<Vec<int32_t>>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Vec<int32_t>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return cast<int32_t>(load<Vec<uint8_t, kLanes<int32_t>>>(from));
#endif
}

OC_INLINE void store_bytes(uint8_t* to, Vec<int32_t> v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i all = bit_cast<__m256i>(v);
  const __m128i words =
      _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
#else
  store(to, cast<uint8_t>(v));
#endif
}

// Transposes a square of vectors in registers.
template <class V, int N>
OC_INLINE void transpose(V (&v)[N]) {
  static_assert(N == kLanesOf<V>);
  OC_UNROLL
  for (int round = 1; round < N; round *= 2) {
    V zipped[N];
    OC_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(v[i], v[i + N / 2]);
      zipped[2 * i + 1] = shuffle<Zip<1>>(v[i], v[i + N / 2]);
    }
    OC_UNROLL
    for (int i = 0; i < N; ++i) v[i] = zipped[i];
  }
}

// Group `group` of four lanes, which must be a constant once loops are unrolled.
OC_INLINE Vec<float, 4> four_of(Vec<float> v, [[maybe_unused]] int group) {
#if defined(__AVX512F__)
  if (group == 0) return _mm512_maskz_extractf32x4_ps(0xff, v, 0);
  if (group == 1) return _mm512_maskz_extractf32x4_ps(0xff, v, 1);
  return group == 2 ? _mm512_maskz_extractf32x4_ps(0xff, v, 2)
                    : _mm512_maskz_extractf32x4_ps(0xff, v, 3);
#elif defined(__AVX2__)
  return group ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v);
#else
  return v;
#endif
}

// Sets that group. Setting group 0 leaves the others undefined.
OC_INLINE Vec<float> with_four([[maybe_unused]] Vec<float> v, [[maybe_unused]] int group,
                               Vec<float, 4> four) {
#if defined(__AVX512F__)
  return group ? _mm512_mask_broadcast_f32x4(v, 0xf << 4 * group, four)
               : _mm512_castps128_ps512(four);
#elif defined(__AVX2__)
  return group ? _mm256_insertf128_ps(v, four, 1) : _mm256_castps128_ps256(four);
#else
  return four;
#endif
}

// A vector of floats, widened to doubles.
struct Wide {
  Vec<double> low, high;
};

OC_INLINE Wide widen(Vec<float> v) {
#if defined(__AVX512F__)
  return {_mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, v, 0)),
          _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, v, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
#else
  return {Vec<double>{v[0], v[1]}, Vec<double>{v[2], v[3]}};
#endif
}

template <class T>
OC_INLINE Vec<double, 2> widen_pair(const T* from) {
#ifdef __SSE2__
  if constexpr (sizeof(T) == 4) {
    return _mm_cvtps_pd(_mm_castsi128_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  }
#endif
  return Vec<double, 2>{from[0], from[1]};
}

OC_INLINE Vec<float> narrow(Wide w) {
  const auto low = cast<float>(w.low), high = cast<float>(w.high);
#if defined(__AVX512F__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(high, low);
#else
  return Vec<float>{low[0], low[1], high[0], high[1]};
#endif
}

}  // namespace oc::OC_TARGET
