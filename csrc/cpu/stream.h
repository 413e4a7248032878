#pragma once

#include "core/args.h"

namespace oc::OC_TARGET {

constexpr size_t kCacheLine = 64;

// Memory that the next slab will need. Loops that only compute fetch a vector's worth of it each
// turn, so that the moves between them find it in cache.
struct Stream {
  uintptr_t at = 0;
  int64_t step = 0;

  OC_INLINE void fetch() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
  }
};

// Fetches `bytes` bytes from `distance` past `start`. They may lie outside the tensor.
OC_INLINE void fetch_lines(const void* start, size_t distance, size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start) + distance;
  OC_UNROLL
  for (size_t i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(first + i));
}

}  // namespace oc::OC_TARGET
