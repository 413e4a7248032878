#pragma once

#include <cmath>

#include "memory.h"
#include "program.h"

namespace emulator {

struct Shape {
  uint32_t blocks, threads;
  size_t shared_bytes;
};

// How launches are measured.
struct Counting {
  bool on = false;  // the instructions' counts include their memory traffic
  // The share of each grid that runs, from its first block on. With less than all of it, later
  // launches read what nothing wrote, so results mean nothing and races are not looked for.
  double share = 1;

  uint32_t blocks(Shape shape) const { return std::ceil(share * shape.blocks); }
};

// Runs a launch to its end. `arguments` points to each of the kernel's.
void run_grid(Kernel& kernel, Shape shape, void** arguments, const std::vector<Region>& regions,
              Counting counting);

}  // namespace emulator
