// setp and testp.
#include <cmath>
#include <map>

#include "warp.h"

namespace emulator {
namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint32_t take_comparison(Instruction& instruction) {
  static const std::map<std::string, uint32_t> ordered = {
      {"lt", kLess},          {"eq", kEqual},
      {"gt", kGreater},       {"ne", kLess | kGreater},
      {"le", kLess | kEqual}, {"ge", kGreater | kEqual},
      {"lo", kLess},          {"ls", kLess | kEqual},
      {"hi", kGreater},       {"hs", kGreater | kEqual},
      {"nan", kUnordered},    {"num", kLess | kEqual | kGreater}};
  for (const auto& [name, outcomes] : ordered) {
    if (instruction.take(name)) return outcomes;
    if (instruction.take(name + "u")) return outcomes | kUnordered;
  }
  throw Unsupported(instruction.text);
}

template <class T>
Action compare(uint32_t outcomes) {
  return lanewise<T, T>([outcomes](T a, T b) -> uint32_t {
    const uint32_t ordered = (a < b) * kLess | (a == b) * kEqual | (a > b) * kGreater;
    return ((ordered ? ordered : kUnordered) & outcomes) != 0;
  });
}

template <class T>
Action classify(Instruction& instruction) {
  if (instruction.take("finite")) return lanewise<T>([](T a) { return std::isfinite(a); });
  if (instruction.take("infinite")) return lanewise<T>([](T a) { return std::isinf(a); });
  throw Unsupported(instruction.text);
}

}  // namespace

Action decode_comparison(Instruction& instruction) {
  if (instruction.opcode != "setp" && instruction.opcode != "testp") return {};
  if (instruction.types.size() != 1 || instruction.first_group != 1) return {};
  const Type type = instruction.types[0];
  if (type.is_float() && type.bits < 32) return {};
  if (instruction.opcode == "testp") {
    return type.bits == 32 ? classify<float>(instruction) : classify<double>(instruction);
  }
  const uint32_t outcomes = take_comparison(instruction);
  if (type.is_float())
    return type.bits == 32 ? compare<float>(outcomes) : compare<double>(outcomes);
  return with_integer(type, [&](auto zero) { return compare<decltype(zero)>(outcomes); });
}

}  // namespace emulator
