#pragma once

#include "core/args.h"
#include "cpu/tuning.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace oc::OC_TARGET {

// Asks for huge pages under a large buffer that is about to be written, as NumPy does. Faulting it
// in 4 KiB at a time can take longer than the kernel itself.
inline void expect_writes([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (!data || bytes < kHugeBufferBytes) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = (start + kPage - 1) & -kPage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) & -kPage, MADV_HUGEPAGE);
#endif
}

}  // namespace oc::OC_TARGET
