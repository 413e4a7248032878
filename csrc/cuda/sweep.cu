// Sweeps one element at a time in a block of one or two warps (see core/sweep.h). A thread holds
// two neighbouring units of the second layer.
#include "cuda/sweep.cuh"

#include "core/swept_rules.h"
#include "cuda/launch.cuh"
#include "cuda/sum.cuh"
#include "cuda/sum_layers.cuh"

namespace oc::cuda {
namespace {

constexpr int kUnits = 2;
// The fewest elements for which a block clears a partial sum of the parameters' gradient.
constexpr int kElementsASum = 8;
constexpr int kArrangingThreads = 256;
// The threads that a kernel leaves registers for. Shared memory holds few more.
constexpr int kResidentThreads = 512;
constexpr unsigned kAllLanes = 0xffffffff;

// The parameters and their gradient as the kernels have them: the middle weight has a row for each
// unit of the first layer, and the second layer is padded to whole threads. One hidden layer gets
// its output as a second: a single unit that is never cut off, and that the last layer passes on.
struct SweptLayers : Layers {
  OC_INLINE explicit SweptLayers(const NetworkArgs& args)
      : Layers(args.first_width(), ceil_div(greater(args.second_width(), 1), kUnits) * kUnits) {
    count += kUnits - 1;
  }
};

// Which number of the flat vector each of those is.
struct SweptOrder {
  explicit SweptOrder(const NetworkArgs& args) : flat(args), swept(args), count(swept.count) {}

  // Padding has -1.
  OC_DEVICE int flat_index(int index) const {
    if (index < swept.middle_weight) return index;
    // After the first layer come rows of the second layer's width, and one for the last bias.
    const unsigned inside = index - swept.middle_weight;
    const int row = inside / swept.second, unit = inside % swept.second;
    const int width = greater(flat.second, 1);
    const int past_first = row < swept.first ? unit * flat.first + row : row * width + unit;
    const int source = flat.middle_weight + past_first;
    return unit < width && source < flat.count ? source : -1;
  }

  Layers flat;
  SweptLayers swept;
  int count;
};

// Copies the layers to `swept`.
template <class T>
__global__ void arrange(NetworkArgs args, SweptOrder order, T* swept) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= order.count) return;
  const T* const source = locate<T>(args, args.layers, order.flat_index(index));
  swept[index] = source ? *source : index == order.swept.last_weight;
}

template <class T, int kThreads>
class Sweep {
  static constexpr int kWarps = kThreads / kWarp;
  // With this pitch, threads that add up different nodes miss each other's banks.
  static constexpr int kPitch = kThreads + 1;

  // Forward, a unit's input is `plain + timed * t`. Backward, these are the sum of its gradient
  // over some nodes, and that of the gradient times t.
  struct alignas(2 * sizeof(T)) Pair {
    T plain, timed;
  };

  // A node with the gradient for the last layer's output there.
  struct alignas(4 * sizeof(T)) Pull {
    T plain, timed, t, padding;
  };

 public:
  using Number = T;

  struct Buffers {
    OC_INLINE Buffers(Arena& shared, int units)
        : t(shared.take<T>(kRunNodes)),
          values(shared.take<T>(kRunNodes)),
          for_values(shared.take<T>(kRunNodes)),
          outputs(shared.take<T>(kRunNodes / 2 * kPitch)),
          first(shared.take<Pair>(units)),
          grad_first(shared.take<Pair>(kWarps * units)),
          pulls(shared.take<Pull>(kRunNodes)),
          starts_on(shared.take<Switch<T>>(units)),
          switches(shared.take<Switch<T>>(units + 1)),
          keys(shared.take<int>(units)) {}

    T *t, *values, *for_values;
    T* outputs;  // each thread's part of the output, for half a run's nodes and then the other half
    Pair *first,
        *grad_first;  // the first layer's bias and weight, and each warp's gradient for them
    Pull* pulls;
    Switch<T>*starts_on, *switches;  // in the first list, `goes_on` says that a unit stays on
    int* keys;
  };

  OC_DEVICE Sweep(const Buffers& buffers, const NetworkArgs& args, const T* parameters, T* partial)
      : t(buffers.t),
        values(buffers.values),
        for_values(buffers.for_values),
        args_(args),
        at_(args),
        buffers_(buffers),
        parameters_(parameters),
        sums_(partial ? partial + int64_t{blockIdx.x} * at_.count : nullptr),
        holds_units_(threadIdx.x * kUnits < at_.second),
        unit_(holds_units_ ? threadIdx.x * kUnits : 0),
        cut_(args.second_width() ? 0 : -kInfinity<T>),
        bias_(read(at_.middle_bias)),
        last_(holds_units_ ? read(at_.last_weight) : Own<T>{}) {
    if (args.grad.data) each(kWarps * at_.first, [&](int j) { buffers_.grad_first[j] = {}; });
    if (sums_) each(at_.count / kUnits, [&](int i) { reinterpret_cast<Own<T>*>(sums_)[i] = {}; });
  }

  static OC_DEVICE bool leads() { return threadIdx.x == 0; }

  template <class F>
  static OC_DEVICE void each(int count, F f) {
    OC_NO_UNROLL
    for (int k = threadIdx.x; k < count; k += kThreads) f(k);
  }

  // Every warp adds up all the nodes.
  template <class F>
  static OC_DEVICE T sum(int count, F f) {
    T total = 0;
    OC_NO_UNROLL
    for (int k = threadIdx.x % kWarp; k < count; k += kWarp) total += f(k);
    return add_lanes(total, 1);
  }

  OC_DEVICE void read_shift(int64_t row) const {
    const T* const shift = args_.shift.as<T>() + row * at_.first;
    each(at_.first, [&](int j) {
      const T bias = parameters_[at_.first_bias + j] + (args_.shift.data ? shift[j] : 0);
      buffers_.first[j] = {bias, parameters_[j]};
    });
  }

  OC_DEVICE void evaluate(int count) { forward<false>(count); }

  OC_DEVICE void backpropagate(int count) {
    forward<true>(count);
    sum_from_end(count);
    sum_from_start();
  }

  // Ends an element's backward pass. The first bias's gradient is also that of its shift.
  OC_DEVICE void write_grad_shift(int64_t row) const {
    __syncthreads();  // every warp has given the first layer its gradient
    each(at_.first, [&](int j) {
      Pair grad{};
      OC_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) {
        Pair& part = buffers_.grad_first[j * kWarps + warp];
        grad.plain += part.plain, grad.timed += part.timed;
        part = {};
      }
      if (args_.grad_shift.data) args_.grad_shift.as<T>()[row * at_.first + j] = grad.plain;
      if (sums_) sums_[j] += grad.timed, sums_[at_.first_bias + j] += grad.plain;
    });
  }

  // Completes the block's part of the parameters' gradient.
  OC_DEVICE void write_sums() const {
    if (!sums_) return;
    if (holds_units_) {
      each_unit([&](int u) {
        sums_at(at_.middle_bias).at[u] = grad_bias_.at[u];
        sums_at(at_.last_weight).at[u] = grad_last_.at[u];
      });
    }
    const double for_last_bias = add_lanes(grad_last_bias_, 1);
    if (leads()) sums_[at_.last_bias] = for_last_bias;
  }

  T *const t, *const values, *const for_values;

 private:
  // A number for each of this thread's units, which one instruction moves.
  template <class U>
  struct alignas(kUnits * sizeof(U)) Own {
    U at[kUnits];
  };

  template <class F>
  static OC_DEVICE void each_unit(F f) {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) f(u);
  }

  // The sum over the lanes that are a multiple of `apart` from this one.
  template <class U>
  static OC_DEVICE U add_lanes(U value, int apart) {
    OC_UNROLL
    for (int distance = apart; distance < kWarp; distance *= 2) {
      value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return value;
  }

  OC_DEVICE Own<T> read(int row) const {
    return *reinterpret_cast<const Own<T>*>(parameters_ + (unit_ + row));
  }

  OC_DEVICE Own<T>& sums_at(int row) const {
    return *reinterpret_cast<Own<T>*>(sums_ + (unit_ + row));
  }

  // Where a first unit's outgoing weights start.
  OC_DEVICE int outgoing(int unit) const { return at_.middle_weight + unit * at_.second; }
  OC_DEVICE Own<T> read_outgoing(int unit) const { return read(outgoing(unit)); }

  static OC_DEVICE void add(Pair (&lines)[kUnits], Own<T> out, T weight, T bias) {
    each_unit([&](int u) {
      lines[u].plain = multiply_add(out.at[u], bias, lines[u].plain);
      lines[u].timed = multiply_add(out.at[u], weight, lines[u].timed);
    });
  }

  // Lists the units that start on, and the switches in their order. One at the run's end closes
  // those.
  OC_DEVICE void find_switches(int count) {
    const int lane = threadIdx.x % kWarp;
    const unsigned before = (1u << lane) - 1;
    start_count_ = switch_count_ = 0;
    __syncthreads();  // the nodes and the first layer are there, and the old lists have been read
    OC_NO_UNROLL
    for (int j = lane; j - lane < at_.first; j += kWarp) {
      const Pair unit = buffers_.first[lesser(j, at_.first - 1)];
      const bool starts = j < at_.first && is_on(unit.timed, unit.plain, t[0]);
      const bool ends = j < at_.first && is_on(unit.timed, unit.plain, t[count - 1]);
      const unsigned starting = __ballot_sync(kAllLanes, starts);
      const unsigned switching = __ballot_sync(kAllLanes, starts != ends);
      if (threadIdx.x < kWarp && starts) {
        const int place = start_count_ + __popc(starting & before);
        buffers_.starts_on[place] = {unit.timed, unit.plain, j, 0, ends};
      }
      if (threadIdx.x < kWarp && starts != ends) {
        buffers_.keys[switch_count_ + __popc(switching & before)] = j;
      }
      start_count_ += __popc(starting), switch_count_ += __popc(switching);
    }
    __syncthreads();  // the units that switch are listed
    each(switch_count_, [&](int s) {
      const int j = buffers_.keys[s];
      const Pair unit = buffers_.first[j];
      const bool was_on = is_on(unit.timed, unit.plain, t[0]);
      int last_same = 0;
      OC_UNROLL
      for (int step = kRunNodes / 2; step; step /= 2) {
        const int k = lesser(last_same + step, count - 1);
        if (is_on(unit.timed, unit.plain, t[k]) == was_on) last_same = k;
      }
      buffers_.keys[s] = switch_key<int>(last_same + 1, j, !was_on);
    });
    __syncthreads();  // every key is there
    each(switch_count_, [&](int s) {
      const int key = buffers_.keys[s];
      int place = 0;
      OC_UNROLL_BY_FOUR
      for (int other = 0; other < switch_count_; ++other) place += buffers_.keys[other] < key;
      const Pair unit = buffers_.first[Switch<T>::from_key(key, 0, 0).unit];
      buffers_.switches[place] = Switch<T>::from_key(key, unit.timed, unit.plain);
    });
    if (leads()) buffers_.switches[switch_count_] = {0, 0, 0, static_cast<int16_t>(count), 0};
    __syncthreads();  // the switches are in order
  }

  template <bool kPulls>
  OC_DEVICE void forward(int count) {
    find_switches(count);
    each_unit([&](int u) { at_start_[u] = {bias_.at[u], 0}; });
    OC_UNROLL_BY_FOUR
    for (int s = 0; s < start_count_; ++s) {
      const Switch<T> on = buffers_.starts_on[s];
      add(at_start_, read_outgoing(on.unit), on.weight, on.bias);
    }
    each_unit([&](int u) { at_end_[u] = at_start_[u]; });
    const Switch<T>* next = buffers_.switches;
    OC_NO_UNROLL
    for (int first = 0; first < count; first += kRunNodes / 2) {
      const int end = lesser(first + kRunNodes / 2, count);
      T* output = buffers_.outputs + threadIdx.x;
      OC_NO_UNROLL
      for (int k = first;; ++next) {
        const Switch<T> change = *next;
        OC_NO_UNROLL
        for (const int stop = lesser<int>(change.node, end); k < stop; ++k, output += kPitch) {
          T part = 0;
          each_unit([&](int u) {
            part = multiply_add(greater(cut_, input(at_end_[u], t[k])), last_.at[u], part);
          });
          *output = part;
        }
        if (k == end) break;
        add(at_end_, read_outgoing(change.unit), change.weight, change.bias);
      }
      __syncthreads();  // every thread's parts are there
      if (first + threadIdx.x < end) finish_node<kPulls>(first + threadIdx.x);
      __syncthreads();  // the values are there, and the parts may be overwritten
    }
  }

  static OC_DEVICE T input(Pair line, T t) { return multiply_add(line.timed, t, line.plain); }

  template <bool kPulls>
  OC_DEVICE void finish_node(int k) {
    T z = parameters_[at_.last_bias];
    OC_UNROLL
    for (int i = 0; i < kThreads; ++i) z += buffers_.outputs[threadIdx.x * kPitch + i];
    const Activated<T> g = positive(z);
    values[k] = g.value;
    if constexpr (kPulls) {
      const T pull = for_values[k] * g.derivative;
      buffers_.pulls[k] = {pull, pull * t[k], t[k], 0};
      grad_last_bias_ += pull;
    }
  }

  // Gives a first unit the gradient that these sums over its nodes make.
  OC_DEVICE void give(int unit, T weight, T bias, Own<T> out, const Pair (&sums)[kUnits]) const {
    Pair grad{};
    Own<T> for_out;
    each_unit([&](int u) {
      const Pair pulled{sums[u].plain * last_.at[u], sums[u].timed * last_.at[u]};
      grad.plain += out.at[u] * pulled.plain, grad.timed += out.at[u] * pulled.timed;
      for_out.at[u] = pulled.plain * bias + pulled.timed * weight;
    });
    if (sums_ && holds_units_) {
      Own<T> total = sums_at(outgoing(unit));
      each_unit([&](int u) { total.at[u] += for_out.at[u]; });
      sums_at(outgoing(unit)) = total;
    }
    // Even lanes add up the one, and odd lanes the other.
    const bool odd = threadIdx.x % 2;
    const T sent = __shfl_xor_sync(kAllLanes, odd ? grad.plain : grad.timed, 1);
    const T total = add_lanes((odd ? grad.timed : grad.plain) + sent, 2);
    T* const own = &buffers_.grad_first[unit * kWarps + threadIdx.x / kWarp % kWarps].plain;
    if (threadIdx.x % kWarp < 2) own[odd] += total;
  }

  // For the units that go on. It undoes the switches, from the last one back.
  OC_DEVICE void sum_from_end(int count) {
    Pair sums[kUnits] = {};
    const Pull* node = buffers_.pulls + count;
    OC_NO_UNROLL
    for (int s = switch_count_ - 1; s >= 0; --s) {
      const Switch<T> change = buffers_.switches[s];
      const Own<T> out = read_outgoing(change.unit);
      OC_NO_UNROLL
      while (node != buffers_.pulls + change.node) {
        const Pull pull = *--node;
        each_unit([&](int u) {
          if (input(at_end_[u], pull.t) > cut_) {
            sums[u].plain += pull.plain, sums[u].timed += pull.timed;
          }
        });
      }
      if (change.goes_on) give(change.unit, change.weight, change.bias, out, sums);
      add(at_end_, out, -change.weight, -change.bias);
    }
  }

  // For the units that start on, and for the later layers.
  OC_DEVICE void sum_from_start() {
    Pair sums[kUnits] = {};
    T for_last[kUnits] = {};
    const Pull* node = buffers_.pulls;
    OC_NO_UNROLL
    for (int s = 0;; ++s) {
      const Switch<T> change = buffers_.switches[s];
      OC_NO_UNROLL
      while (node != buffers_.pulls + change.node) {
        const Pull pull = *node++;
        each_unit([&](int u) {
          if (const T value = input(at_start_[u], pull.t); value > cut_) {
            sums[u].plain += pull.plain, sums[u].timed += pull.timed;
            for_last[u] += value * pull.plain;
          }
        });
      }
      if (s == switch_count_) break;
      const Own<T> out = read_outgoing(change.unit);
      if (!change.goes_on) give(change.unit, -change.weight, -change.bias, out, sums);
      add(at_start_, out, change.weight, change.bias);
    }
    OC_NO_UNROLL
    for (int s = 0; s < start_count_; ++s) {
      const Switch<T> on = buffers_.starts_on[s];
      if (on.goes_on) give(on.unit, on.weight, on.bias, read_outgoing(on.unit), sums);
    }
    each_unit([&](int u) {
      grad_bias_.at[u] += sums[u].plain * last_.at[u], grad_last_.at[u] += for_last[u];
    });
  }

  const NetworkArgs& args_;
  const SweptLayers at_;
  const Buffers buffers_;
  const T* const parameters_;
  // The block's part of the parameters' gradient. Every element reads and rewrites most of it, so
  // in float64 it would move twice the bytes, and its scratch would hold half the blocks.
  T* const sums_;
  const bool holds_units_;  // or else it repeats the first thread's, and gives them no last weight
  const unsigned unit_;
  const T cut_;  // the second layer's activation is greater(cut_, input)
  const Own<T> bias_, last_;
  Pair at_start_[kUnits], at_end_[kUnits];
  Own<double> grad_bias_{}, grad_last_{};
  double grad_last_bias_ = 0;  // of the nodes that this thread finishes
  int start_count_, switch_count_;
};

// A block takes every gridDim-th element.
template <class T, int kThreads, Direction kDirection, class Args>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    sweep_kernel(Args args, const T* parameters, T* partial) {
  Arena shared(shared_memory);
  Sweep<T, kThreads> sweep({shared, args.first_width()}, args, parameters, partial);
  for (int64_t element = blockIdx.x; element < args.count; element += gridDim.x) {
    if constexpr (kDirection == Direction::kForward) {
      sweep_forward(args, sweep, element);
    } else {
      sweep_backward(args, sweep, element);
    }
  }
  sweep.write_sums();
}

template <class T, int kThreads, class Args>
size_t launch_sweep(const Args& args, const Launch& launch) {
  const SweptOrder order(args);
  const int64_t wanted = ceil_div<int64_t>(args.count, kElementsASum);
  const int parts = args.sums_parameters ? summing_parts<T>(wanted, order.count) : 0;
  Arena scratch(launch.scratch);
  T* const swept = scratch.take<T>(order.count);
  T* const partial = parts ? scratch.take<T>(int64_t{parts} * order.count) : nullptr;
  if (scratch.used() > launch.scratch_bytes) return scratch.used();

  const NetworkArgs& network = args;
  launch_kernel(arrange<T>, {ceil_div(order.count, kArrangingThreads), kArrangingThreads}, launch,
                network, order, swept);
  const Shape shape{parts ? parts : lesser(args.count, kMaxBlocks), kThreads,
                    shared_bytes<typename Sweep<T, kThreads>::Buffers>(args.first_width())};
  launch_kernel(args.grad.data ? sweep_kernel<T, kThreads, Direction::kBackward, Args>
                               : sweep_kernel<T, kThreads, Direction::kForward, Args>,
                shape, launch, args, swept, partial);
  if (parts) sum_layers<T>(args, order, partial, parts, launch);
  return scratch.used();
}

template <class Args>
size_t run(const Args& args, const Launch& launch) {
  const auto with = [&](auto number) {
    using T = decltype(number);
    return args.second_width() <= kUnits * kWarp
               ? launch_sweep<T, kWarp>(args, launch)
               : launch_sweep<T, kMaxSweptWidth / kUnits>(args, launch);
  };
  return args.is_double() ? with(0.0) : with(0.0f);
}

}  // namespace

size_t run_sweep(const IntegralArgs& args, const Launch& launch) { return run(args, launch); }
size_t run_sweep(const MonotonicArgs& args, const Launch& launch) { return run(args, launch); }

}  // namespace oc::cuda
