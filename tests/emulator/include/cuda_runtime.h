// As much of CUDA as our kernels use, for the host compiler. emulator.cpp runs it.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

struct dim3 {
  unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

// Where in the source a thread waits. Threads that wait together must be at the same site.
struct Site {
  const char* file;
  int line;
};

constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  return {file, line};
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Waits for the block, and returns whether any thread raised its flag.
bool meet_block(Site site, bool flag);

// Waits for the warp, and returns the 32 words that its lanes brought.
const int* meet_warp(Site site, unsigned mask, int word);

}  // namespace emulator

inline void __syncthreads(emulator::Site site = emulator::here()) {
  emulator::meet_block(site, false);
}

inline int __syncthreads_or(int flag, emulator::Site site = emulator::here()) {
  return emulator::meet_block(site, flag);
}

inline int __shfl_sync(unsigned mask, int word, int lane, emulator::Site site = emulator::here()) {
  return emulator::meet_warp(site, mask, word)[lane & 31];
}

inline unsigned __ballot_sync(unsigned mask, int flag, emulator::Site site = emulator::here()) {
  const int* const flags = emulator::meet_warp(site, mask, flag);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= (flags[lane] ? 1u : 0u) << lane;
  return votes;
}

inline int __popc(unsigned word) { return __builtin_popcount(word); }

const char* cudaGetErrorString(cudaError_t);

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096,
                "a kernel takes at most 4 KiB of arguments");
  return emulator::run(*config, [&] { kernel(arguments...); });
}
