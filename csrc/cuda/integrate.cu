// Quadrature of a small network. A block takes 32 integrals, and their nodes two at a time.
#include "core/entry.h"
#include "cuda/integrate.cuh"
#include "cuda/launch_network.cuh"
#include "cuda/sweep.cuh"

namespace oc::cuda {
namespace {

template <class T>
struct Integral {
  OC_DEVICE Integral(const IntegralArgs& args, int64_t at)
      : lower(args.lower.as<T>()[at]), upper(args.upper.as<T>()[at]) {}

  // Two nodes with their weights. A second node past the last one repeats it, with no weight.
  struct Nodes {
    TwoPoints<T> t, weight;
  };

  OC_DEVICE Nodes nodes(const IntegralArgs& args, int one, int other) const {
    const auto first = TwoPoints<T>::load(args.rule.as<T>() + 2 * one);
    const auto second = TwoPoints<T>::load(args.rule.as<T>() + 2 * lesser(other, args.nodes - 1));
    return {{node_between(lower, upper, first.at[0]), node_between(lower, upper, second.at[0])},
            {first.at[1], other < args.nodes ? second.at[1] : 0}};
  }

  T lower, upper;
};

template <class Network, class T = typename Network::Number>
__global__ void __launch_bounds__(Network::kThreads) integrate_forward(IntegralArgs args) {
  Arena shared(shared_memory);
  Network network(shared, args);
  const Element element(args, blockIdx.x);
  const Integral<T> integral(args, element.at);
  network.read_shift(element.at);
  T total = 0;
  OC_NO_UNROLL
  for (int node = 0; node < args.nodes; node += 2) {
    const auto [t, weight] = integral.nodes(args, node, node + 1);
    const TwoPoints<T> g = network.evaluate(t);
    total = multiply_add(g.at[1], weight.at[1], multiply_add(g.at[0], weight.at[0], total));
  }
  if (element.writes()) args.out.as<T>()[element.at] = total * (integral.upper - integral.lower);
}

template <class Network, class T = typename Network::Number>
__global__ void __launch_bounds__(Network::kThreads, Network::kBlocks)
    integrate_backward(IntegralArgs args, double* partial) {
  Arena shared(shared_memory);
  Network network(shared, args);
  const bool inward = args.goes_inward();
  // Leibniz's rule needs only the two ends.
  const int stride = inward ? 1 : args.nodes - 1;
  for (int64_t tile = blockIdx.x; tile * kWarp < args.count; tile += gridDim.x) {
    const Element element(args, tile);
    const Integral<T> integral(args, element.at);
    network.read_shift(element.at);
    const T grad = args.grad.as<T>()[element.at];
    const T scaled = element.exists ? grad * (integral.upper - integral.lower) : 0;
    T at_lower = 0, at_upper = 0;
    OC_NO_UNROLL
    for (int node = 0; node < args.nodes; node += 2 * stride) {
      const auto [t, weight] = integral.nodes(args, node, node + stride);
      const TwoPoints<T> g =
          network.backpropagate(t, {scaled * weight.at[0], scaled * weight.at[1]}, inward);
      if (node == 0) at_lower = g.at[0];
      at_upper = g.at[1];
    }
    if (element.writes()) {
      args.grad_lower.as<T>()[element.at] = -grad * at_lower;
      args.grad_upper.as<T>()[element.at] = grad * at_upper;
    }
    network.write_grad_shift(element.at, element.exists);
  }
  if (partial) network.write_sums(partial);
}

template <class Network>
struct Passes {
  static auto forward() { return integrate_forward<Network>; }
  static auto backward() { return integrate_backward<Network>; }
};

size_t takes_network(const IntegralArgs& args) {
  if (args.third_width()) return false;
  if (!args.tanh) return args.widest() <= kMaxSweptWidth;
  if (!args.second_width()) return args.widest() <= kMaxHiddenWidth;
  if (args.in_double) return args.widest() <= kMaxDoubleTanhWidth;
  const bool is_mostly_padding =
      args.first_width() > Eights::kMaxWidth && args.second_width() < kLeastPaddedTanhWidth;
  return args.widest() <= kMaxHiddenWidth && !is_mostly_padding;
}

}  // namespace

size_t run_integrate(const IntegralArgs& args, const Launch& launch) {
  if (should_sweep(args, args.nodes)) return run_sweep(args, launch);
  return run_network<Passes>(args, launch);
}

OC_KERNEL(integrate, IntegralArgs, run_integrate);
OC_QUESTION(takes_network, IntegralArgs, takes_network);

}  // namespace oc::cuda
