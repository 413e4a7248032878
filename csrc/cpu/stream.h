#pragma once

#include "core/args.h"

namespace oc::OC_TARGET {

// Memory that the next slab will need. Loops that only compute fetch a vector's worth of it each
// turn, so that the moves between them find it in cache.
struct Stream {
  uintptr_t at = 0;
  int64_t step = 0;

  OC_INLINE void fetch() {
    if (step) __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
  }
};

}  // namespace oc::OC_TARGET
