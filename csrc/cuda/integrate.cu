// Quadrature of a small network. A block takes 32 integrals, and their nodes in turn.
#include "core/entry.h"
#include "cuda/integrand.cuh"
#include "cuda/sum.cuh"

namespace oc::cuda {
namespace {

constexpr int kMaxThreads = kMaxHiddenWidth / kUnits * kWarp;

// One lane's integral. Past the end it has no length and no gradient.
template <class T>
struct Integral {
  OC_DEVICE Integral(const IntegralArgs& args, int64_t at)
      : at(at), exists(at < args.count), lower(read(args.lower)), upper(read(args.upper)) {}

  OC_DEVICE T read(const Array& array) const { return exists ? array.as<T>()[at] : 0; }

  // Every warp has the value, and the first one writes it.
  OC_DEVICE void write(const Array& array, T value) const {
    if (exists && threadIdx.x < kWarp) array.as<T>()[at] = value;
  }

  OC_DEVICE T* row(const Array& array, int width) const {
    return exists && array.data ? array.as<T>() + at * width : nullptr;
  }

  int64_t at;
  bool exists;
  T lower, upper;
};

template <class T, class Activation>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(IntegralArgs args) {
  Arena shared(shared_memory);
  Network<T, Activation> network(shared, args);
  const Integral<T> integral(args, int64_t{blockIdx.x} * kWarp + network.lane);
  network.set_bias(integral.row(args.shift, args.first_width));
  const T* const rule = args.rule.as<T>();
  T total = 0;
  for (int node = 0; node < args.nodes; ++node) {
    const T t = node_between(integral.lower, integral.upper, rule[2 * node]);
    total += positive(network.evaluate(t)).value * rule[2 * node + 1];
  }
  integral.write(args.out, total * (integral.upper - integral.lower));
}

// Writes the block's sums from its threads'.
template <class T, class Activation>
OC_DEVICE void write_sums(const Network<T, Activation>& network, const NetworkSums<T>& own,
                          double* sums) {
  const Layers& at = network.at;
  const auto add_over_points = [&](bool exists, int index, double value) {
    for (int distance = 1; distance < kWarp; distance *= 2)
      value += shuffle(value, network.lane ^ distance);
    if (exists && network.lane == 0) sums[index] = value;
  };
  add_over_points(network.unit == 0, at.last_bias, own.last_bias);
  OC_UNROLL
  for (int u = 0; u < kUnits; ++u) {
    const int j = network.unit + u;
    add_over_points(j < at.first, j, own.first_weight[u]);
    add_over_points(j < at.first, at.first_bias + j, own.first_bias[u]);
    add_over_points(j < at.second, at.middle_bias + j, own.middle_bias[u]);
    add_over_points(j < at.last, at.last_weight + j, own.last_weight[u]);
    OC_UNROLL
    for (int half = 0; half < kMaxHiddenWidth / kWarp; ++half) {
      const int i = half * kWarp + network.lane;
      if (j < at.second && i < at.first)
        sums[at.middle_weight + j * at.first + i] = own.middle[u][half];
    }
  }
}

template <class T, class Activation>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(IntegralArgs args, double* partial) {
  Arena shared(shared_memory);
  Network<T, Activation> network(shared, args);
  const T* const rule = args.rule.as<T>();
  const bool inward = partial || args.grad_shift.data;
  const int last_node = args.nodes - 1;
  NetworkSums<T> sums{};
  for (int64_t tile = blockIdx.x; tile * kWarp < args.count; tile += gridDim.x) {
    const Integral<T> integral(args, tile * kWarp + network.lane);
    network.set_bias(integral.row(args.shift, args.first_width));
    const T grad = integral.read(args.grad), scaled = grad * (integral.upper - integral.lower);
    T grad_bias[kUnits] = {};
    // Leibniz's rule needs only the two ends.
    for (int node = 0; node <= last_node; node += inward ? 1 : last_node) {
      const T t = node_between(integral.lower, integral.upper, rule[2 * node]);
      const Activated<T> g = positive(network.evaluate(t));
      if (node == 0) integral.write(args.grad_lower, -grad * g.value);
      if (node == last_node) integral.write(args.grad_upper, grad * g.value);
      if (inward) network.propagate(t, scaled * rule[2 * node + 1] * g.derivative, grad_bias, sums);
    }
    T* const grad_shift = integral.row(args.grad_shift, args.first_width);
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      sums.first_bias[u] += grad_bias[u];
      if (grad_shift && network.unit + u < args.first_width)
        grad_shift[network.unit + u] = grad_bias[u];
    }
  }
  if (partial) write_sums(network, sums, partial + blockIdx.x * network.at.count);
}

template <class T, class Activation>
size_t run(const IntegralArgs& args, const Launch& launch) {
  const Layers at(args);
  const int warps = count_warps(at);
  Shape shape{ceil_div<int64_t>(args.count, kWarp), warps * kWarp,
              shared_bytes<NetworkBuffers<T>>(warps)};
  if (!args.grad.data) {
    launch_kernel(forward_kernel<T, Activation>, shape, launch, args);
    return 0;
  }
  // Narrow networks have small blocks and few parameters, so more blocks can keep sums.
  const int most = kSummingBlocks * (kMaxThreads / shape.threads);
  if (args.grad_parameters.data) shape.blocks = lesser<int64_t>(shape.blocks, most);
  const int parts = args.grad_parameters.data ? static_cast<int>(shape.blocks) : 0;
  const size_t needed = sizeof(double) * parts * at.count;
  if (needed > launch.scratch_bytes) return needed;
  double* const partial = parts ? static_cast<double*>(launch.scratch) : nullptr;
  launch_kernel(backward_kernel<T, Activation>, shape, launch, args, partial);
  if (parts) sum_parts(partial, parts, at.count, args.grad_parameters, launch);
  return needed;
}

template <class T>
size_t choose_activation(const IntegralArgs& args, const Launch& launch) {
  return args.tanh ? run<T, Tanh>(args, launch) : run<T, Relu>(args, launch);
}

}  // namespace

size_t run_integrate(const IntegralArgs& args, const Launch& launch) {
  return args.upper.dtype == DType::kFloat64 ? choose_activation<double>(args, launch)
                                             : choose_activation<float>(args, launch);
}

OC_KERNEL(integrate, IntegralArgs, run_integrate);

}  // namespace oc::cuda
