// Chooses a Network's design, and deals the elements out to its blocks.
#pragma once

#include "cuda/integrand.cuh"
#include "cuda/sum_layers.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {

// A float32 network takes the first of these that holds it with the least padding.
using Tens = Design<10, 2, 50, 2>;
using Eights = Design<8, 2, 56, 2>;
using Widest = Design<8, 1, kMaxHiddenWidth, 1>;  // and every float64 network

// This lane's element of a tile of 32. Past the end a lane repeats the last one, and must not
// write.
struct Element {
  OC_DEVICE Element(const NetworkArgs& args, int64_t tile)
      : at(lesser(tile * kWarp + threadIdx.x % kWarp, args.count - 1)),
        exists(at == tile * kWarp + threadIdx.x % kWarp) {}

  // Every warp has the element's results, and the first one writes them.
  OC_DEVICE bool writes() const { return exists && threadIdx.x < kWarp; }

  int64_t at;
  bool exists;
};

// A block's sums lie as the flat vector does.
struct FlatOrder {
  OC_DEVICE int flat_index(int index) const { return index; }

  int count;
};

// Launches Kernels<Network>::forward() with a block for each tile, or else backward(), whose blocks
// take every gridDim-th tile and write their sums to the second argument, if that is not null.
template <template <class> class Kernels, class Network, class Args>
size_t launch_network(const Args& args, const Launch& launch) {
  const Layers at(args);
  const int warps = Network::count_warps(at);
  Shape shape{ceil_div<int64_t>(args.count, kWarp), warps * kWarp,
              shared_bytes<typename Network::Buffers>(warps, args.grad.data != nullptr)};
  if (!args.grad.data) {
    launch_kernel(Kernels<Network>::forward(), shape, launch, args);
    return 0;
  }
  // Narrow networks have small blocks and few parameters, so more blocks can keep sums.
  const int most = kSummingBlocks * (Network::kThreads / shape.threads);
  if (args.sums_parameters) shape.blocks = lesser<int64_t>(shape.blocks, most);
  const int parts = args.sums_parameters ? static_cast<int>(shape.blocks) : 0;
  const size_t needed = sizeof(double) * parts * at.count;
  if (needed > launch.scratch_bytes) return needed;
  double* const partial = parts ? static_cast<double*>(launch.scratch) : nullptr;
  launch_kernel(Kernels<Network>::backward(), shape, launch, args, partial);
  if (parts)
    sum_layers<typename Network::Number>(args, FlatOrder{at.count}, partial, parts, launch);
  return needed;
}

template <template <class> class Kernels, class Args>
size_t run_network(const Args& args, const Launch& launch) {
  return with_network_types(args, [&](auto number, auto activation) {
    using T = decltype(number);
    using Activation = decltype(activation);
    const auto with = [&](auto design) {
      return launch_network<Kernels, Network<T, Activation, decltype(design)>>(args, launch);
    };
    if constexpr (sizeof(T) == 8) {
      return with(Widest{});
    } else {
      const int width = args.widest();
      const bool tens_pad_least =
          Tens::count_warps(width) * Tens::kUnits <= Eights::count_warps(width) * Eights::kUnits;
      if (width <= Tens::kMaxWidth && tens_pad_least) return with(Tens{});
      return width <= Eights::kMaxWidth ? with(Eights{}) : with(Widest{});
    }
  });
}

}  // namespace oc::cuda
