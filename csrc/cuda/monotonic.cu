// A monotonic network. A block takes 32 elements, and walks their panels until the last arrives.
// Every warp follows the same walks, so all of them leave the loop together.
#include "core/monotonic.h"

#include "core/entry.h"
#include "cuda/launch_network.cuh"
#include "cuda/sweep.cuh"

namespace oc::cuda {
namespace {

OC_DEVICE bool in_any_lane(bool flag) { return __ballot_sync(0xffffffff, flag); }

// The threads that the forward pass leaves registers for. Left to itself, ptxas aims for more, and
// then spills.
template <class T>
constexpr int kForwardThreads = sizeof(T) == 8         ? 512
                                : kArchitecture >= 120 ? 768
                                                       : 1024;

template <class Network, class T = typename Network::Number>
__global__ void __launch_bounds__(Network::kThreads, kForwardThreads<T> / Network::kThreads)
    monotonic_forward(MonotonicArgs args) {
  Arena shared(shared_memory);
  Network network(shared, args);
  const Element element(args, blockIdx.x);
  network.read_shift(args.row(element.at));
  ForwardWalk<T> walk(args, element.at);
  for (bool walking = true; in_any_lane(walking);) {
    const TwoPoints<T> g = network.evaluate({walk.middle(), walk.end()});
    walking = !walk.step(args, g.at[0], g.at[1]);
  }
  if (element.writes()) walk.write(args, element.at);
}

template <class Network, class T = typename Network::Number>
__global__ void __launch_bounds__(Network::kThreads, Network::kBlocks)
    monotonic_backward(MonotonicArgs args, double* partial) {
  Arena shared(shared_memory);
  Network network(shared, args);
  // The forward pass had a block for each tile, so their count fits.
  for (unsigned tile = blockIdx.x; int64_t{tile} * kWarp < args.count; tile += gridDim.x) {
    const Element element(args, tile);
    const int64_t row = args.row(element.at);
    network.read_shift(row);
    BackwardWalk<T> walk(args, element.at, row, element.writes());
    for (bool walking = element.exists && args.goes_inward(); in_any_lane(walking);) {
      network.backpropagate({walk.middle(), walk.end()},
                            {walking ? walk.for_middle() : 0, walking ? walk.for_end() : 0});
      if (walking) walking = !walk.step();
    }
    int same_tile = tile;
    disguise(same_tile);  // or the element would hold registers during the walk
    const Element walked(args, same_tile);
    network.write_grad_shift(walked.at, walked.exists);
  }
  if (partial) network.write_sums(partial);
}

template <class Network>
struct Passes {
  static auto forward() { return monotonic_forward<Network>; }
  static auto backward() { return monotonic_backward<Network>; }
};

size_t run(const MonotonicArgs& args, const Launch& launch) {
  if (should_sweep(args, args.usual_nodes())) return run_sweep(args, launch);
  return run_network<Passes>(args, launch);
}

}  // namespace

OC_KERNEL(monotonic, MonotonicArgs, run);
OC_QUESTION(crossing_size, MonotonicArgs, crossing_size);

}  // namespace oc::cuda
