#pragma once

#include "memory.h"
#include "program.h"

namespace emulator {

struct Shape {
  uint32_t blocks, threads;
  size_t shared_bytes;
};

// Runs a launch to its end. `arguments` points to each of the kernel's. If it is `counting`, the
// instructions' counts include their memory traffic.
void run_grid(Kernel& kernel, Shape shape, void** arguments, const std::vector<Region>& regions,
              bool counting);

}  // namespace emulator
