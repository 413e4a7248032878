// Runs a CUDA grid on one CPU thread, as unkindly as the hardware may.
//
// Blocks run one at a time, in random order. Within a block, a warp runs until it reaches a
// barrier before the next warp starts, and its lanes likewise between shuffles, both in an order
// that changes each time. Shared memory starts as NaN, and ends where the launch says.
#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace oc::cuda {
// The limit for a kernel that does not opt in to more, and a zone that it must leave alone.
constexpr size_t kSharedLimit = 48 << 10, kGuard = 4 << 10;
alignas(64) char shared_memory[kSharedLimit + kGuard];
}  // namespace oc::cuda

namespace emulator {
namespace {

using oc::cuda::shared_memory;
constexpr int kWarp = 32;
constexpr char kPoison = -1;

enum class State { kAtWarp, kAtBlock, kDone };

struct Thread {
  std::unique_ptr<Fiber> fiber;
  State state = State::kDone;
  Site site{};
  int word = 0;
};

std::mutex one_launch;
std::minstd_rand dice;
Fiber scheduler;
Thread threads[1024];
const std::function<void()>* kernel;
int warp_words[1024];
bool block_flag;
thread_local std::string failure;

void wait(State state, Site site, int word) {
  Thread& me = threads[threadIdx.x];
  me.state = state, me.site = site, me.word = word;
  me.fiber->switch_to(scheduler);
}

void thread_main() {
  threads[threadIdx.x].fiber->arrive();
  for (;;) {
    (*kernel)();
    wait(State::kDone, {"the kernel's end", 0}, 0);
  }
}

// Ascending, descending or shuffled: a missing barrier often hides in all but one of them.
std::vector<int> some_order(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  const int kind = dice() % 4;
  if (kind == 1) std::reverse(order.begin(), order.end());
  if (kind > 1) std::shuffle(order.begin(), order.end(), dice);
  return order;
}

// The state that these threads share. If they do not wait at one site, none can ever go on.
State common_state(int first, int count, const char* fault) {
  const auto name = [](int i) {
    const Site site = threads[i].site;
    return "thread " + std::to_string(i) + " is at " + site.file + ":" + std::to_string(site.line);
  };
  const Thread& lead = threads[first];
  for (int i = first; i < first + count; ++i) {
    const Thread& other = threads[i];
    if (other.state != lead.state || other.site.line != lead.site.line ||
        (other.site.file != lead.site.file && strcmp(other.site.file, lead.site.file))) {
      throw fault + (": " + name(first) + " and " + name(i));
    }
  }
  return lead.state;
}

void run_warp(int first) {
  for (;;) {
    for (const int lane : some_order(kWarp)) {
      threadIdx.x = first + lane;
      Thread& thread = threads[threadIdx.x];
      if (!thread.fiber) thread.fiber = std::make_unique<Fiber>(thread_main);
      scheduler.switch_to(*thread.fiber);
    }
    const auto shuffles = [](const Thread& thread) { return thread.state == State::kAtWarp; };
    if (std::none_of(threads + first, threads + first + kWarp, shuffles)) return;
    common_state(first, kWarp, "deadlock in a warp");
    for (int i = first; i < first + kWarp; ++i) warp_words[i] = threads[i].word;
  }
}

void run_block(size_t shared_bytes) {
  char* const end = shared_memory + shared_bytes;
  memset(shared_memory, kPoison, shared_bytes + oc::cuda::kGuard);
  ASAN_POISON_MEMORY_REGION(end, sizeof shared_memory - shared_bytes);
  const int count = blockDim.x;
  do {
    for (const int warp : some_order(count / kWarp)) run_warp(warp * kWarp);
    block_flag = std::any_of(threads, threads + count, [](const Thread& t) { return t.word; });
  } while (common_state(0, count, "divergent barrier") != State::kDone);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  if (std::count(end, end + oc::cuda::kGuard, kPoison) != oc::cuda::kGuard) {
    throw std::string("write past the end of shared memory");
  }
}

void check_limits(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y * grid.z * block.y * block.z != 1 || block.x % kWarp) {
    throw std::string("only one axis and whole warps are emulated");
  }
  if (block.x < 1 || block.x > 1024) throw std::string("a block holds 1 to 1024 threads");
  if (grid.x < 1 || grid.x > 0x7fffffff) throw std::string("a grid holds 1 to 2^31 - 1 blocks");
  if (config.dynamicSmemBytes > oc::cuda::kSharedLimit) {
    throw std::string("a block has at most 48 KiB of shared memory");
  }
}

}  // namespace

bool meet_block(Site site, bool flag) {
  wait(State::kAtBlock, site, flag);
  return block_flag;
}

const int* meet_warp(Site site, unsigned mask, int word) {
  if (mask != 0xffffffff) site = {"a partial mask, which is not emulated", int(threadIdx.x)};
  wait(State::kAtWarp, site, word);
  return warp_words + threadIdx.x / kWarp * kWarp;
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const std::lock_guard<std::mutex> lock(one_launch);
  try {
    check_limits(config);
    kernel = &thread;
    gridDim = config.gridDim, blockDim = config.blockDim;
    for (const int block : some_order(gridDim.x)) {
      blockIdx.x = block;
      run_block(config.dynamicSmemBytes);
    }
    return cudaSuccess;
  } catch (const std::string& fault) {
    failure = fault;
    ASAN_UNPOISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
    for (Thread& stuck : threads) stuck.fiber.release();  // their stacks cannot be unwound
    return cudaErrorLaunchFailure;
  }
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::failure.c_str(); }
