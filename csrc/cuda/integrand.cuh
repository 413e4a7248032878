// A block that evaluates the integrand at two points for each of 32 elements, and takes the
// gradient back through it.
//
// A lane holds one element, and a warp kUnits units of each layer. Units past a layer's width have
// zero weights. Layers pass through shared memory. Every warp ends with the same values, so each
// can follow its elements without asking the others.
#pragma once

#include <numeric>

#include "core/integrand.h"
#include "cuda/launch.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {

// How a block holds a network. A warp owns `kUnits` units of each layer, and `kPoints` of an
// element's two points go through the layers together, so that a weight, once read, serves both.
// `kMaxWidth` is what then fits in 48 KiB. The backward pass leaves registers for `kBlocks` blocks
// on a multiprocessor.
template <int kUnitsAWarp, int kPointsAPass, int kWidest, int kLeastBlocks>
struct Design {
  static constexpr int kUnits = kUnitsAWarp, kPoints = kPointsAPass, kMaxWidth = kWidest;
  static constexpr int kThreads = kMaxWidth / kUnits * kWarp, kBlocks = kLeastBlocks;

  static OC_INLINE int count_warps(int width) { return ceil_div(width, kUnits); }
};

// Neighbours in memory, which one instruction moves.
template <class T, int kCount>
struct alignas(std::gcd(sizeof(T) * kCount, size_t{16})) Several {
  T at[kCount];

  static OC_DEVICE Several load(const T* from) { return *reinterpret_cast<const Several*>(from); }
  OC_DEVICE void store(T* to) const { *reinterpret_cast<Several*>(to) = *this; }
};

template <class T>
using TwoPoints = Several<T, 2>;

template <class T, class Activation, class Design>
class Network {
  static constexpr int kUnits = Design::kUnits, kPoints = Design::kPoints;
  using Points = Several<T, kPoints>;
  using Four = Several<T, 4>;
  // With this pitch, lanes that read four points each of different units miss each other's banks.
  static constexpr int kPitch = kPoints * kWarp + 4;
  // In float64 the middle weight does not fit beside the rest, and is read through the cache.
  static constexpr bool kStagesMiddle = sizeof(T) == 4;

 public:
  using Number = T;
  static constexpr int kThreads = Design::kThreads, kBlocks = Design::kBlocks;

  static int count_warps(const Layers& at) {
    return Design::count_warps(greater(at.first, at.second));
  }

  struct Buffers {
    OC_INLINE Buffers(Arena& shared, int warps, bool backward)
        : first_weight(shared.take<T>(kMaxHiddenWidth)),
          first_bias(shared.take<T>(kMaxHiddenWidth)),
          middle_bias(shared.take<T>(kMaxHiddenWidth)),
          last_weight(shared.take<T>(kMaxHiddenWidth)),
          outputs(shared.take<T>(warps * kWarp * kPoints)),
          middle(shared.take<T>(kStagesMiddle ? warps * kUnits * Design::kMaxWidth : 0)),
          first(shared.take<T>(warps * kUnits * kPitch)),
          second(shared.take<T>(backward ? warps * kUnits * kPitch : 0)) {}

    T *first_weight, *first_bias, *middle_bias, *last_weight;
    T* outputs;  // each warp's part of the output
    T* middle;
    T* first;   // the first layer's values
    T* second;  // the gradient before the second layer's activation
  };

  OC_DEVICE Network(Arena& shared, const NetworkArgs& args)
      : args_(args),
        at_(args),
        lane_(threadIdx.x % kWarp),
        unit_(threadIdx.x / kWarp * kUnits),
        warps_(blockDim.x / kWarp),
        buffers_(shared, warps_, args.grad.data) {
    const int units = warps_ * kUnits;
    if (const int i = threadIdx.x; i < units) {
      const int pitch = 1 + args.context_features;
      buffers_.first_weight[i] = i < at_.first ? args.layers[0].as<T>()[i * pitch] : 0;
      buffers_.first_bias[i] = i < at_.first ? args.layers[1].as<T>()[i] : 0;
      buffers_.middle_bias[i] = i < at_.second ? args.layers[3].as<T>()[i] : 0;
      buffers_.last_weight[i] = i < at_.last ? last_layer<T>(args, args.layers, 0)[i] : 0;
    }
    OC_NO_UNROLL
    for (int i = lane_; kStagesMiddle && i < units; i += kWarp) {
      OC_UNROLL
      for (int u = 0; u < kUnits; ++u) {
        const int j = unit_ + u;
        square(j / 2 * 2, i / 2 * 2)[j % 2 * 2 + i % 2] = global_middle(j, i);
      }
    }
    __syncthreads();  // the parameters are staged
  }

  // Starts an element, whose shift is in this row.
  OC_DEVICE void read_shift(int64_t row) {
    const auto bias = of_warp(buffers_.first_bias);
    const T* const shift = args_.shift.as<T>() + row * at_.first + unit_;
    const int count = args_.shift.data ? at_.first - unit_ : 0;
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      bias_[u] = bias.at[u] + (u < count ? shift[u] : 0), grad_bias_[u] = 0;
    }
  }

  // Ends an element's backward pass. The first bias's gradient is also that of its shift.
  OC_DEVICE void write_grad_shift(int64_t row, bool exists) {
    T* const grad_shift = args_.grad_shift.as<T>() + row * at_.first + unit_;
    const int count = exists && args_.grad_shift.data ? at_.first - unit_ : 0;
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const T total = add_lanes(grad_bias_[u]);
      if (lane_ == u) sums_.first_bias += total;
      if (u < count) grad_shift[u] = grad_bias_[u];
    }
  }

  OC_DEVICE TwoPoints<T> evaluate(TwoPoints<T> t) { return backpropagate(t, {}, false); }

  // Gives the integrand, and if `inward`, adds to the gradients what `for_value` gives them.
  OC_DEVICE TwoPoints<T> backpropagate(TwoPoints<T> t, TwoPoints<T> for_value, bool inward = true) {
    if constexpr (kPoints == 2) {
      return pass(t, for_value, inward);
    } else {
      TwoPoints<T> g{};
      OC_NO_UNROLL
      for (int p = 0; p < 2; ++p) {
        g = {g.at[1], pass({t.at[0]}, {for_value.at[0]}, inward).at[0]};
        t.at[0] = t.at[1], for_value.at[0] = for_value.at[1];
      }
      return g;
    }
  }

  // Writes the block's part of the parameters' gradient.
  OC_DEVICE void write_sums(double* partial) const {
    double* const sums = partial + int64_t{blockIdx.x} * at_.count;
    const auto write = [&](bool exists, int index, T value, int apart = 1) {
      value = add_lanes(value, apart);
      if (exists && lane_ < apart) sums[index] = value;
    };
    write(unit_ == 0, at_.last_bias, sums_.last_bias);
    if (lane_ < kUnits && unit_ + lane_ < at_.first) {
      sums[at_.first_bias + unit_ + lane_] = sums_.first_bias;
    }
    const int span = outer_span();
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const int j = unit_ + u;
      write(j < at_.first, j, sums_.first_weight[u]);
      write(j < at_.second, at_.middle_bias + j, sums_.middle_bias[u]);
      write(j < at_.last, at_.last_weight + j, sums_.last_weight[u]);
      OC_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int i = half * span + lane_;
        write(j < at_.second && i < at_.first, at_.middle_weight + j * at_.first + i,
              sums_.middle[u][half], span);
      }
    }
  }

 private:
  // The sum over the lanes that are a multiple of `apart` from this one.
  static OC_DEVICE T add_lanes(T value, int apart = 1) {
    for (int distance = apart; distance < kWarp; distance *= 2) {
      value += __shfl_xor_sync(0xffffffff, value, distance);
    }
    return value;
  }

  // Calls f(u, p) for each of this warp's units and this lane's points.
  template <class F>
  static OC_DEVICE void each(F f) {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      OC_UNROLL
      for (int p = 0; p < kPoints; ++p) f(u, p);
    }
  }

  // This lane's points of a unit.
  template <class U>
  OC_DEVICE U* own(U* layer, int unit) const {
    return layer + unit * kPitch + lane_ * kPoints;
  }

  OC_DEVICE Several<T, kUnits> of_warp(const T* by_unit) const {
    return Several<T, kUnits>::load(by_unit + unit_);
  }

  OC_DEVICE void store_layer(T* layer, const Points (&values)[kUnits]) const {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) values[u].store(own(layer, unit_) + u * kPitch);
  }

  OC_DEVICE T global_middle(int j, int i) const {
    return j < at_.second && i < at_.first ? args_.layers[2].as<T>()[j * at_.first + i] : 0;
  }

  // The middle weight is staged in squares of two rows and two columns, from an even j and i on.
  // One instruction reads a square, for the weight and for its transpose alike.
  OC_DEVICE T* square(int j, int i) const {
    return buffers_.middle + j * Design::kMaxWidth + 2 * i;
  }

  OC_DEVICE Four read_square(int j, int i) const {
    if constexpr (kStagesMiddle) return Four::load(square(j, i));
    return {{global_middle(j, i), global_middle(j, i + 1), global_middle(j + 1, i),
             global_middle(j + 1, i + 1)}};
  }

  // Adds the middle weight, or backward its transpose, times a whole layer to this warp's units.
  template <Direction kDirection>
  OC_DEVICE void add_product(const T* layer, int width, Points (&sums)[kUnits]) const {
    constexpr bool kForward = kDirection == Direction::kForward;
    OC_NO_UNROLL
    for (int from = 0; from < width; from += 2) {
      const Points in[] = {Points::load(own(layer, from)), Points::load(own(layer, from) + kPitch)};
      each([&](int u, int p) {
        const int to = unit_ + u / 2 * 2;
        const Four weights = kForward ? read_square(to, from) : read_square(from, to);
        OC_UNROLL
        for (int k = 0; k < 2; ++k) {
          const T weight = weights.at[kForward ? u % 2 * 2 + k : k * 2 + u % 2];
          sums[u].at[p] = multiply_add(weight, in[k].at[p], sums[u].at[p]);
        }
      });
    }
  }

  OC_DEVICE Points pass(Points t, Points for_value, bool inward) {
    Points last[kUnits];
    const auto first_weight = of_warp(buffers_.first_weight);
    each([&](int u, int p) {
      last[u].at[p] = Activation::value(multiply_add(t.at[p], first_weight.at[u], bias_[u]));
    });
    if (at_.second) store_layer(buffers_.first, last);
    __syncthreads();  // the first layer is whole, and the last pass's outputs have been read
    if (at_.second) evaluate_second(last);

    auto last_weight = of_warp(buffers_.last_weight);
    Points z{};
    each([&](int u, int p) { z.at[p] = multiply_add(last[u].at[p], last_weight.at[u], z.at[p]); });
    z.store(buffers_.outputs + threadIdx.x * kPoints);
    __syncthreads();  // every warp's part is there
    Points g = add_outputs();
    OC_UNROLL
    for (int p = 0; p < kPoints; ++p) {
      const Activated<T> activated = positive(g.at[p]);
      g.at[p] = activated.value, for_value.at[p] *= activated.derivative;
    }
    if (!inward) return g;

    last_weight = of_warp(buffers_.last_weight);  // again, to spare registers
    // From here on `last` holds the gradient before a layer's activation.
    each([&](int u, int p) {
      if (u == 0) sums_.last_bias += for_value.at[p];
      sums_.last_weight[u] += for_value.at[p] * last[u].at[p];
      last[u].at[p] = Activation::backward(last[u].at[p], for_value.at[p] * last_weight.at[u]);
    });
    if (at_.second) propagate_second(last);
    each([&](int u, int p) {
      grad_bias_[u] += last[u].at[p];
      sums_.first_weight[u] += last[u].at[p] * t.at[p];
    });
    return g;
  }

  OC_DEVICE Points add_outputs() const {
    Points z;
    OC_UNROLL
    for (int p = 0; p < kPoints; ++p) z.at[p] = *last_layer<T>(args_, args_.layers, 1);
    OC_UNROLL
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      if (warp == warps_) break;
      const Points part = Points::load(buffers_.outputs + (warp * kWarp + lane_) * kPoints);
      OC_UNROLL
      for (int p = 0; p < kPoints; ++p) z.at[p] += part.at[p];
    }
    return z;
  }

  OC_DEVICE void evaluate_second(Points (&values)[kUnits]) const {
    const auto bias = of_warp(buffers_.middle_bias);
    each([&](int u, int p) { values[u].at[p] = bias.at[u]; });
    add_product<Direction::kForward>(buffers_.first, at_.first, values);
    each([&](int u, int p) { values[u].at[p] = Activation::value(values[u].at[p]); });
  }

  // Turns the gradient before the second layer's activation into that before the first's.
  OC_DEVICE void propagate_second(Points (&grad)[kUnits]) {
    store_layer(buffers_.second, grad);
    each([&](int u, int p) { sums_.middle_bias[u] += grad[u].at[p]; });
    __syncthreads();  // the second layer's gradient is whole
    if (args_.sums_parameters) add_outer_product();
    each([&](int u, int p) { grad[u].at[p] = 0; });
    add_product<Direction::kBackward>(buffers_.second, at_.second, grad);
    each([&](int u, int p) {
      const Points value = Points::load(own(buffers_.first, unit_) + u * kPitch);
      grad[u].at[p] = Activation::backward(value.at[p], grad[u].at[p]);
    });
    __syncthreads();  // the next evaluation overwrites the first layer
  }

  // For the middle weight's gradient a lane takes two units of the first layer, this far apart.
  // Where that leaves lanes over, each run of this many takes its own share of the points.
  OC_DEVICE int outer_span() const { return at_.first > 32 ? 32 : at_.first > 16 ? 16 : 8; }

  OC_DEVICE void add_outer_product() {
    const int span = outer_span(), i = lane_ & (span - 1), top = at_.first - 1;
    const int first_point = lane_ / span * 4, points_a_turn = kWarp / span * 4;
    const T* const rows[] = {buffers_.first + lesser(i, top) * kPitch,
                             buffers_.first + lesser(i + span, top) * kPitch};
    OC_NO_UNROLL
    for (int point = first_point; point < kPoints * kWarp; point += points_a_turn) {
      const Four in[] = {Four::load(rows[0] + point), Four::load(rows[1] + point)};
      OC_UNROLL
      for (int u = 0; u < kUnits; ++u) {
        const Four before = Four::load(buffers_.second + (unit_ + u) * kPitch + point);
        OC_UNROLL
        for (int c = 0; c < 4; ++c) {
          sums_.middle[u][0] += before.at[c] * in[0].at[c];
          sums_.middle[u][1] += before.at[c] * in[1].at[c];
        }
      }
    }
  }

  // One thread's part of the parameters' gradient, for its warp's units.
  struct Sums {
    T first_weight[kUnits], middle_bias[kUnits], last_weight[kUnits];
    T last_bias, middle[kUnits][2];
    T first_bias;  // of the unit that has this lane's number, for all lanes: it spares registers
  };

  const NetworkArgs& args_;
  const Layers at_;
  const int lane_, unit_, warps_;
  const Buffers buffers_;
  T bias_[kUnits], grad_bias_[kUnits];
  Sums sums_{};
};

}  // namespace oc::cuda
