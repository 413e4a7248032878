// A block that evaluates the integrand at 32 points, and takes the gradient back through it.
//
// A lane holds one point, and a warp kUnits units of each layer. Units past a layer's width have
// zero weights. Layers pass through shared memory, which is read four values at a time.
#pragma once

#include "core/integrand.h"
#include "cuda/group.cuh"
#include "cuda/tuning.cuh"

namespace oc::cuda {

template <class T>
struct alignas(16) Four {
  T at[4];
};

template <class T>
OC_DEVICE Four<T> load_four(const T* from) {
  return *reinterpret_cast<const Four<T>*>(from);
}

// Warps that a network needs.
OC_INLINE int count_warps(const Layers& at) {
  return ceil_div(greater(at.first, at.second), kUnits);
}

template <class T>
struct NetworkBuffers {
  // With this pitch, lanes that read four points each of different units miss each other's banks.
  static constexpr int kPitch = kWarp + 4;
  // In float64 the middle weight does not fit beside the rest, and is read through the cache.
  static constexpr bool kStagesMiddle = sizeof(T) == 4;

  OC_INLINE NetworkBuffers(Arena& shared, int warps)
      : units(warps * kUnits),
        first_weight(shared.take<T>(units)),
        middle_bias(shared.take<T>(units)),
        last_weight(shared.take<T>(units)),
        middle(shared.take<T>(kStagesMiddle ? units * units : 0)),
        first(shared.take<T>(units * kPitch)),
        second(shared.take<T>(units * kPitch)),
        outputs(shared.take<T>(warps * kWarp)) {}

  int units;
  T *first_weight, *middle_bias, *last_weight, *middle;
  T* first;    // the first layer's values
  T* second;   // the gradient before the second layer's activation
  T* outputs;  // each warp's part of the output
};

// One thread's part of the parameters' gradient. `middle` is for its warp's units of the second
// layer and, of the first, units `lane` and `lane + 32`. The rest is for its own point.
template <class T>
struct NetworkSums {
  T first_weight[kUnits], first_bias[kUnits], middle_bias[kUnits], last_weight[kUnits], last_bias;
  T middle[kUnits][kMaxHiddenWidth / kWarp];
};

template <class T, class Activation>
class Network {
  static constexpr int kPitch = NetworkBuffers<T>::kPitch;

 public:
  OC_DEVICE Network(Arena& shared, const IntegralArgs& args)
      : at(args),
        lane(threadIdx.x % kWarp),
        unit(threadIdx.x / kWarp * kUnits),
        parameters_(args.parameters.as<T>()),
        buffers_(shared, blockDim.x / kWarp) {
    const int units = buffers_.units;
    for (int i = threadIdx.x; i < units; i += blockDim.x) {
      buffers_.first_weight[i] = i < at.first ? parameters_[i] : 0;
      buffers_.middle_bias[i] = i < at.second ? parameters_[at.middle_bias + i] : 0;
      buffers_.last_weight[i] = i < at.last ? parameters_[at.last_weight + i] : 0;
    }
    for (int i = threadIdx.x; buffers_.kStagesMiddle && i < units * units; i += blockDim.x) {
      buffers_.middle[i] = global_middle(i / units, i % units);
    }
    __syncthreads();  // the parameters are staged
  }

  // `shift` is this point's row of additions to the first bias, or null.
  OC_DEVICE void set_bias(const T* shift) {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const int i = unit + u;
      bias_[u] = i < at.first ? parameters_[at.first_bias + i] + (shift ? shift[i] : 0) : 0;
    }
  }

  // The input of the positive function, in every warp.
  OC_DEVICE T evaluate(T t) {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      last_[u] = Activation::value(bias_[u] + t * buffers_.first_weight[unit + u]);
      buffers_.first[(unit + u) * kPitch + lane] = last_[u];
    }
    __syncthreads();  // the first layer is whole, and the last call's outputs have been read
    if (at.second) evaluate_second();
    T output = 0;
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) output += last_[u] * buffers_.last_weight[unit + u];
    buffers_.outputs[threadIdx.x] = output;
    __syncthreads();  // every warp's part is there
    T z = parameters_[at.last_bias];
    for (int i = lane; i < static_cast<int>(blockDim.x); i += kWarp) z += buffers_.outputs[i];
    return z;
  }

  // Takes `grad` back from the last evaluation's result. The first bias's gradient is kept apart,
  // because it is also that of this point's shift.
  OC_DEVICE void propagate(T t, T grad, T (&grad_bias)[kUnits], NetworkSums<T>& sums) const {
    T into[kUnits];
    sums.last_bias += grad;
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      sums.last_weight[u] += grad * last_[u];
      into[u] = grad * buffers_.last_weight[unit + u];
    }
    if (at.second) propagate_second(into, sums);
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const T before = Activation::backward(buffers_.first[(unit + u) * kPitch + lane], into[u]);
      grad_bias[u] += before;
      sums.first_weight[u] += before * t;
    }
  }

  const Layers at;
  const int lane, unit;

 private:
  OC_DEVICE T global_middle(int j, int i) const {
    return j < at.second && i < at.first ? parameters_[at.middle_weight + j * at.first + i] : 0;
  }

  // The weights from four units of the first layer, from i on, to unit j of the second.
  OC_DEVICE Four<T> middle(int j, int i) const {
    if constexpr (NetworkBuffers<T>::kStagesMiddle) {
      return load_four(buffers_.middle + j * buffers_.units + i);
    } else {
      return {{global_middle(j, i), global_middle(j, i + 1), global_middle(j, i + 2),
               global_middle(j, i + 3)}};
    }
  }

  OC_DEVICE void evaluate_second() {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) last_[u] = buffers_.middle_bias[unit + u];
    OC_NO_UNROLL
    for (int i = 0; i < at.first; i += 4) {
      T in[4];
      OC_UNROLL
      for (int c = 0; c < 4; ++c) in[c] = buffers_.first[(i + c) * kPitch + lane];
      OC_UNROLL
      for (int u = 0; u < kUnits; ++u) {
        const Four<T> weights = middle(unit + u, i);
        OC_UNROLL
        for (int c = 0; c < 4; ++c) last_[u] += weights.at[c] * in[c];
      }
    }
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) last_[u] = Activation::value(last_[u]);
  }

  // `into` comes as the gradient at the second layer's values, and leaves as that at the first's.
  OC_DEVICE void propagate_second(T (&into)[kUnits], NetworkSums<T>& sums) const {
    OC_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const T before = Activation::backward(last_[u], into[u]);
      buffers_.second[(unit + u) * kPitch + lane] = before;
      sums.middle_bias[u] += before;
      into[u] = 0;
    }
    __syncthreads();  // the second layer's gradient is whole
    OC_NO_UNROLL
    for (int j = 0; j < at.second; ++j) {
      const T before = buffers_.second[j * kPitch + lane];
      OC_UNROLL
      for (int u = 0; u < kUnits; u += 4) {
        const Four<T> weights = middle(j, unit + u);
        OC_UNROLL
        for (int c = 0; c < 4; ++c) into[u + c] += weights.at[c] * before;
      }
    }
    OC_UNROLL
    for (int half = 0; half < kMaxHiddenWidth / kWarp; ++half) {
      const int i = half * kWarp + lane;
      if (i >= at.first) break;
      OC_NO_UNROLL
      for (int point = 0; point < kWarp; point += 4) {
        const Four<T> in = load_four(buffers_.first + i * kPitch + point);
        OC_UNROLL
        for (int u = 0; u < kUnits; ++u) {
          const Four<T> before = load_four(buffers_.second + (unit + u) * kPitch + point);
          OC_UNROLL
          for (int c = 0; c < 4; ++c) sums.middle[u][half] += before.at[c] * in.at[c];
        }
      }
    }
    __syncthreads();  // the next evaluation overwrites the first layer
  }

  const T* parameters_;
  NetworkBuffers<T> buffers_;
  T bias_[kUnits], last_[kUnits];
};

}  // namespace oc::cuda
