// Floating-point arithmetic. What a GPU approximates is correctly rounded here.
#include <cfenv>
#include <cmath>

#include "warp.h"

namespace emulator {
namespace {

// Runs an action with the host's rounding set to .rz, .rm or .rp.
Action rounded(Action action, std::string_view rounding) {
  if (rounding.empty() || rounding == "rn") return action;
  const int mode = rounding == "rz" ? FE_TOWARDZERO : rounding == "rm" ? FE_DOWNWARD : FE_UPWARD;
  return [=](Warp& warp, Instruction& instruction, Mask mask) {
    fesetround(mode);
    action(warp, instruction, mask);
    fesetround(FE_TONEAREST);
  };
}

// -0 is less than +0. NaN loses, unless it `spreads`.
template <class T>
T extreme(T a, T b, bool greatest, bool spreads) {
  if (a != a || b != b) return (a != a) == spreads ? a : b;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == greatest ? b : a;
}

template <class T>
auto function_of_one(const std::string& opcode) -> T (*)(T) {
  if (opcode == "rcp") return [](T a) { return 1 / a; };
  if (opcode == "sqrt") return [](T a) { return std::sqrt(a); };
  if (opcode == "rsqrt") return [](T a) -> T { return 1 / std::sqrt(double{a}); };
  if (opcode == "ex2") return [](T a) { return std::exp2(a); };
  if (opcode == "lg2") return [](T a) { return std::log2(a); };
  if (opcode == "tanh") return [](T a) { return std::tanh(a); };
  if (opcode == "sin") return [](T a) { return std::sin(a); };
  if (opcode == "cos") return [](T a) { return std::cos(a); };
  return nullptr;
}

template <class T>
Action arithmetic(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  const T tiny = instruction.take("ftz") ? std::numeric_limits<T>::min() : 0;
  const bool saturates = instruction.take("sat");
  const auto flush = [tiny](T a) { return std::fabs(a) < tiny ? std::copysign(T{}, a) : a; };
  const auto finished = [=](auto f) {
    return [=](auto... sources) {
      const T result = flush(f(flush(sources)...));
      return saturates ? (result > 0 ? std::min<T>(result, 1) : 0) : result;
    };
  };
  if (opcode == "add") return lanewise<T, T>(finished([](T a, T b) { return a + b; }));
  if (opcode == "sub") return lanewise<T, T>(finished([](T a, T b) { return a - b; }));
  if (opcode == "mul") return lanewise<T, T>(finished([](T a, T b) { return a * b; }));
  if (opcode == "div") return lanewise<T, T>(finished([](T a, T b) { return a / b; }));
  if (opcode == "abs") return lanewise<T>(finished([](T a) { return std::fabs(a); }));
  if (opcode == "neg") return lanewise<T>(finished([](T a) { return -a; }));
  if (opcode == "copysign") return lanewise<T, T>([](T a, T b) { return std::copysign(b, a); });
  if (opcode == "fma" || opcode == "mad") {
    return lanewise<T, T, T>(finished([](T a, T b, T c) { return std::fma(a, b, c); }));
  }
  if (opcode == "min" || opcode == "max") {
    const bool greatest = opcode == "max", spreads = instruction.take("NaN");
    return lanewise<T, T>(finished([=](T a, T b) { return extreme(a, b, greatest, spreads); }));
  }
  const auto function = function_of_one<T>(opcode);
  return function ? lanewise<T>(finished(function)) : Action{};
}

}  // namespace

Action decode_float(Instruction& instruction) {
  if (instruction.types.size() != 1) return {};
  const Type type = instruction.types[0];
  if (type.kind != 'f' || type.bits < 32) return {};
  instruction.take_one({"approx", "full"});
  const std::string_view rounding = instruction.take_one({"rn", "rz", "rm", "rp"});
  const Action action =
      type.bits == 32 ? arithmetic<float>(instruction) : arithmetic<double>(instruction);
  return action ? rounded(action, rounding) : action;
}

}  // namespace emulator
