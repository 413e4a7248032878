// The memory that one launch sees.
#pragma once

#include "program.h"
#include "races.h"

namespace emulator {

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };

// A generic address carries its space in the top byte. Global ones are the host's own.
constexpr int kSpaceShift = 56;

// Static shared memory starts at address 0, and dynamic shared memory here. The gap catches a step
// out of either.
constexpr uint64_t kDynamicShared = 1 << 20;

// Global memory that kernels may touch. A GPU's allocations start on a cache line, so sectors and
// lines are counted from `allocation`.
struct Region {
  uint64_t start, end, allocation;
};

class Memory {
 public:
  Memory(const Kernel& kernel, int threads, size_t dynamic_bytes, void** arguments,
         const std::vector<Region>& regions);

  void start_block() { races.start_block(shared_.size()); }

  struct Place {
    char* data;
    Space space;
    uint64_t counted;  // the address, as banks and caches see it
  };

  // Where a thread's access lands. It throws unless all of it is in bounds and aligned.
  Place locate(Space space, uint64_t address, int bytes, int thread);

  RaceDetector races;

 private:
  Place locate_global(uint64_t address, int bytes);

  const Kernel& kernel_;
  const std::vector<Region>& regions_;
  Region recent_{};
  std::vector<char> parameters_, shared_, local_;
};

}  // namespace emulator
