#pragma once

#include "core/args.h"

namespace oc {

// Cuts the caller's scratch into buffers on cache-line boundaries. With no scratch it only counts,
// so one piece of code both sizes the scratch and lays it out.
class Arena {
 public:
  OC_INLINE explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  template <class T>
  OC_INLINE T* take(size_t count) {
    const size_t start = used_;
    used_ += (count * sizeof(T) + 63) / 64 * 64;
#ifdef __CUDA_ARCH__
    // Through an integer, nvcc would lose sight of the address space and use slower generic loads.
    return reinterpret_cast<T*>(base_ + start);
#else
    // The base may be null, and C++ allows no arithmetic on that pointer.
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base_) + start);
#endif
  }

  OC_INLINE size_t used() const { return used_; }

  // The same launch with the scratch that is left, for a later step.
  OC_INLINE Launch rest_of(Launch launch) {
    launch.scratch = take<char>(0);
    launch.scratch_bytes -= used_;
    return launch;
  }

 private:
  char* base_;
  size_t used_ = 0;
};

}  // namespace oc
