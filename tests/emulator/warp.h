// A warp's registers, and the means to apply a scalar function to each of its lanes.
#pragma once

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "program.h"

namespace emulator {

template <class T>
using Lanes = std::array<T, kLanes>;

struct alignas(64) Plane : Lanes<uint32_t> {};

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) return bit_cast<float>(static_cast<uint32_t>(bits));
  if constexpr (std::is_same_v<T, double>) return bit_cast<double>(bits);
  return static_cast<T>(bits);
}

// Signed integers are extended. A GPU's float32 arithmetic has only one NaN.
template <class T>
uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value != value ? 0x7fffffff : bit_cast<uint32_t>(value);
  }
  if constexpr (std::is_same_v<T, double>) return bit_cast<uint64_t>(value);
  return static_cast<uint64_t>(value);
}

template <class F>
void for_lanes(Mask mask, F f) {
  for (; mask; mask &= mask - 1) f(__builtin_ctz(mask));
}

class Memory;

struct Warp {
  // Lanes that run together, from `at` until they reach `join`.
  struct Path {
    int at, join;
    Mask lanes;
  };

  int number;
  Plane* planes;
  Memory* memory;
  std::vector<Path> paths;  // the last one runs
  Mask alive;
  bool counting;

  template <class T>
  Lanes<T> read(Operand operand) const {
    const Plane* const from = planes + operand.plane;
    Lanes<T> values;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t high = sizeof(T) == 8 && operand.wide ? from[1][lane] : 0;
      values[lane] = from_bits<T>(high << 32 | from[0][lane]);
    }
    return values;
  }

  template <class T>
  void write(Operand operand, const Lanes<T>& values, Mask mask) {
    Plane half;
    for (int lane = 0; lane < kLanes; ++lane) half[lane] = to_bits(values[lane]);
    blend(planes[operand.plane], half, mask);
    if (!operand.wide) return;
    for (int lane = 0; lane < kLanes; ++lane) half[lane] = to_bits(values[lane]) >> 32;
    blend(planes[operand.plane + 1], half, mask);
  }

  // The lanes where a predicate holds. Only its lowest bit counts.
  Mask holds(Operand predicate) const {
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= (planes[predicate.plane][lane] & 1) << lane;
    return predicate.negated ? ~mask : mask;
  }

  void write_predicate(Operand predicate, Mask value, Mask mask) {
    Lanes<uint32_t> bits;
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = value >> lane & 1;
    write(predicate, bits, mask);
  }

 private:
  static void blend(Plane& to, const Plane& from, Mask mask) {
    if (mask == kAllLanes) {
      to = from;
    } else {
      for_lanes(mask, [&](int lane) { to[lane] = from[lane]; });
    }
  }
};

template <class... Sources, class F, size_t... kIndex>
Action lanewise(F f, std::index_sequence<kIndex...>) {
  return [f](Warp& warp, Instruction& instruction, Mask mask) {
    const auto apply = [&](const Lanes<Sources>&... sources) {
      Lanes<decltype(f(Sources{}...))> results;
      for (int lane = 0; lane < kLanes; ++lane) results[lane] = f(sources[lane]...);
      warp.write(instruction.operands[0], results, mask);
    };
    apply(warp.read<Sources>(instruction.operands[1 + kIndex])...);
  };
}

// The action `d = f(a, b, ...)`. Idle lanes call f too, with anything, so it must never trap.
template <class... Sources, class F>
Action lanewise(F f) {
  return lanewise<Sources...>(f, std::index_sequence_for<Sources...>{});
}

// Calls f with a value of the C++ type for an integer or predicate type.
template <class F>
Action with_integer(Type type, F f) {
  const bool is_signed = type.kind == 's';
  if (type.bits == 64) return is_signed ? f(int64_t{}) : f(uint64_t{});
  if (type.bits == 16) return is_signed ? f(int16_t{}) : f(uint16_t{});
  return is_signed ? f(int32_t{}) : f(uint32_t{});
}

// The low bits of a value, extended as their type says.
inline uint64_t extend(uint64_t bits, Type type) {
  const int spare = 64 - type.bits;
  return type.kind == 's' ? static_cast<int64_t>(bits << spare) >> spare : bits << spare >> spare;
}

}  // namespace emulator
