// What may follow the default map and change its order: a class stage, and a shift to other
// proportions. `corrected` in order_calib/reference/serving.py is the same in PyTorch.
#pragma once

#include "core/module.h"
#include "core/rank_slopes.h"

namespace oc {

template <class T>
class Correction {
 public:
  OC_INLINE explicit Correction(const ServeRowsArgs& args) : args_(args) {
    if (!has_stage()) return;
    const T log_softness = *args.log_softness.as<T>();
    hardness_ = exponential(clamp<T>(-log_softness, -kWidestExponent<T>, kWidestExponent<T>));
  }

  OC_INLINE bool has_stage() const { return args_.bias.data; }

  // A mask counts as the mask level, so that a row of masks has a total too.
  template <class V>
  static OC_INLINE V floored(V logit) {
    return greater(logit, splat<V>(kMaskLevel<T>));
  }

  // `mass / total` is the class's probability.
  template <class V>
  OC_INLINE V evidence(V mass, V total) const {
    return log_one_plus(mass * (hardness_ / total));
  }

  // `own(array)` reads the class's entry. `mixed` is its row of the matrix times the evidence.
  template <class V, class Own>
  OC_INLINE V result(V logit, V evidence, V mixed, Own own) const {
    V out = logit;
    if (has_stage()) out = out + own(args_.bias) + own(args_.diagonal) * evidence + mixed;
    if (args_.shift.data) out += own(args_.shift);
    return logit <= kMaskLevel<T> ? logit : out;
  }

 private:
  const ServeRowsArgs& args_;
  T hardness_ = 0;
};

}  // namespace oc
