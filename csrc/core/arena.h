#pragma once

#include "core/args.h"

namespace oc {

// Cuts the caller's scratch into buffers on cache-line boundaries. With no scratch it only counts,
// so one piece of code both sizes the scratch and lays it out.
class Arena {
 public:
  OC_INLINE explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  OC_INLINE T* take(size_t count) {
    const uintptr_t start = base_ + used_;
    used_ += (count * sizeof(T) + 63) / 64 * 64;
    return reinterpret_cast<T*>(start);
  }

  OC_INLINE size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace oc
