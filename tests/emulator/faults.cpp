// Kernels with one fault each, to show that the emulator reports it. The first argument names one.
#include <cstdio>

#include "cuda/launch.cuh"

namespace {

using oc::cuda::shared_memory;

void nothing() {}

void divergent_barrier() {
  if (threadIdx.x < 32) __syncthreads();
}

void lonely_shuffle() {
  if (threadIdx.x == 0) __shfl_sync(0xffffffff, 0, 1);
  __syncthreads();
}

void overrun() { shared_memory[threadIdx.x + 1] = 0; }

void unwritten() { printf("%d ", shared_memory[threadIdx.x]); }

void order() { printf("%u ", threadIdx.x); }

}  // namespace

int main(int, char** arguments) {
  const struct {
    std::string name;
    void (*kernel)();
    oc::cuda::Shape shape;
  } cases[] = {
      {"divergent barrier", divergent_barrier, {1, 64}},
      {"lonely shuffle", lonely_shuffle, {1, 32}},
      {"overrun", overrun, {1, 64, 64}},
      {"unwritten", unwritten, {1, 32, 32}},
      {"order", order, {16, 64}},
      {"large block", nothing, {1, 1056}},
      {"empty grid", nothing, {0, 32}},
      {"much shared memory", nothing, {1, 32, 49153}},
  };
  try {
    for (const auto& c : cases) {
      if (c.name == arguments[1]) oc::cuda::launch_kernel(c.kernel, c.shape, {});
    }
  } catch (const std::runtime_error& error) {
    puts(error.what());
  }
}
