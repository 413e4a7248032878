// Moves between records of four values, one for each lane, and four vectors of their fields.
//
// In float32 a record is one 16-byte load or store, and the rest is shuffles that stay inside 16
// bytes. That takes fewer instructions than transposing whole vectors, or than a gather.
#pragma once

#include "cpu/simd.h"

namespace oc::OC_TARGET {

// Within each group of four lanes, interleaves a half of a and of b, in runs of kRun.
template <int kHalf, int kRun>
struct ZipFours {
  static constexpr int source(int i, int n) {
    return i / 4 * 4 + 2 * kHalf + (kRun == 1 ? i % 4 / 2 + i % 2 * n : i % 2 + i % 4 / 2 * n);
  }
};

template <class V>
OC_INLINE void transpose_fours(V (&v)[4]) {
  const V a = shuffle<ZipFours<0, 1>>(v[0], v[1]), b = shuffle<ZipFours<0, 1>>(v[2], v[3]);
  const V c = shuffle<ZipFours<1, 1>>(v[0], v[1]), d = shuffle<ZipFours<1, 1>>(v[2], v[3]);
  v[0] = shuffle<ZipFours<0, 2>>(a, b), v[1] = shuffle<ZipFours<1, 2>>(a, b);
  v[2] = shuffle<ZipFours<0, 2>>(c, d), v[3] = shuffle<ZipFours<1, 2>>(c, d);
}

template <class V>
constexpr bool kHasFastRecords = sizeof(V) == kVectorBytes && sizeof(Lane<V>) == 4;

// Records that lie `pitch` values apart.
template <class E>
struct Pitched {
  E* at;
  size_t pitch;

  OC_INLINE E* operator()(int) {
    E* const record = at;
    at += pitch;
    // Or the compiler keeps a pointer for each lane, and runs out of registers.
    asm("" : "+r"(at));
    return record;
  }
};

// fields[f][lane] = record(lane)[f]. Both functions call `record` once for each lane, in order.
template <class V, class Record>
OC_INLINE void load_records(Record record, V (&fields)[4]) {
  if constexpr (kHasFastRecords<V>) {
    OC_UNROLL
    for (int lane = 0; lane < kLanesOf<V>; ++lane) {
      V& v = fields[lane % 4];
      v = bit_cast<V>(with_four(lane < 4 ? Vec<float>{} : bit_cast<Vec<float>>(v), lane / 4,
                                load<Vec<float, 4>>(record(lane))));
    }
    transpose_fours(fields);
  } else {
    Lane<V> lanes[4][kLanesOf<V>];
    OC_UNROLL
    for (int lane = 0; lane < kLanesOf<V>; ++lane) {
      const auto* const values = record(lane);
      for (int f = 0; f < 4; ++f) lanes[f][lane] = values[f];
    }
    memcpy(fields, lanes, sizeof lanes);
  }
}

// The reverse. A record may overlap the next, and `fields` is used up.
template <class V, class Record>
OC_INLINE void store_records(Record record, V (&fields)[4]) {
  if constexpr (kHasFastRecords<V>) transpose_fours(fields);
  OC_UNROLL
  for (int lane = 0; lane < kLanesOf<V>; ++lane) {
    auto* const values = record(lane);
    if constexpr (kHasFastRecords<V>) {
      store(values, four_of(bit_cast<Vec<float>>(fields[lane % 4]), lane / 4));
    } else {
      for (int f = 0; f < 4; ++f) values[f] = fields[f][lane];
    }
  }
}

}  // namespace oc::OC_TARGET
