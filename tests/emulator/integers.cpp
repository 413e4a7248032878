// Integer arithmetic, and logic on bits and predicates. The build makes signed overflow wrap.
#include "warp.h"

namespace emulator {
namespace {

template <class T>
constexpr uint32_t kBits = 8 * sizeof(T);

template <class T>
Action multiply(Instruction& instruction) {
  using Whole = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  using Product = std::conditional_t<sizeof(T) == 8, unsigned __int128, Whole>;
  const std::string_view part = instruction.take_one({"lo", "hi", "wide"});
  const auto with_addend = [&](auto product) {
    using Result = decltype(product(T{}, T{}));
    if (instruction.opcode == "mul") return lanewise<T, T>(product);
    return lanewise<T, T, Result>([=](T a, T b, Result c) -> Result { return product(a, b) + c; });
  };
  if (part == "lo") return with_addend([](T a, T b) -> T { return a * b; });
  if (part == "wide") return with_addend([](T a, T b) { return Whole{a} * b; });
  return with_addend([](T a, T b) -> T { return static_cast<Product>(a) * b >> kBits<T>; });
}

template <class T>
Action arithmetic(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "mul" || opcode == "mad") return multiply<T>(instruction);
  if (opcode == "add") return lanewise<T, T>([](T a, T b) -> T { return a + b; });
  if (opcode == "sub") return lanewise<T, T>([](T a, T b) -> T { return a - b; });
  if (opcode == "min") return lanewise<T, T>([](T a, T b) { return a < b ? a : b; });
  if (opcode == "max") return lanewise<T, T>([](T a, T b) { return a < b ? b : a; });
  if (opcode == "neg") return lanewise<T>([](T a) -> T { return -a; });
  if (opcode == "abs") return lanewise<T>([](T a) -> T { return a > 0 ? a : -a; });
  if (opcode != "div" && opcode != "rem") return {};
  return lanewise<T, T>([remainder = opcode == "rem"](T a, T b) -> T {
    const T minus_one = -1;
    if (b == 0) return minus_one;
    const T quotient = std::is_signed_v<T> && b == minus_one ? -a : a / b;
    return remainder ? a - quotient * b : quotient;
  });
}

uint64_t low_bits(uint32_t count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0}; }

// Shifts by the type's width or more leave only the sign.
template <class T>
T shift_right(T a, uint32_t by) {
  return by < kBits<T> ? a >> by : a >> (kBits<T> - 1) >> 1;
}

template <class T>
T shift_left(T a, uint32_t by) {
  return by < kBits<T> ? static_cast<std::make_unsigned_t<T>>(a) << by : 0;
}

// How many bits a number needs.
uint32_t bit_length(uint64_t a) { return a ? 64 - __builtin_clzll(a) : 0; }

template <class T>
Action bitwise(Instruction& instruction) {
  using U = uint32_t;
  const std::string& opcode = instruction.opcode;
  if (opcode == "and") return lanewise<T, T>([](T a, T b) -> T { return a & b; });
  if (opcode == "or") return lanewise<T, T>([](T a, T b) -> T { return a | b; });
  if (opcode == "xor") return lanewise<T, T>([](T a, T b) -> T { return a ^ b; });
  if (opcode == "not") return lanewise<T>([](T a) -> T { return ~a; });
  if (opcode == "shl") return lanewise<T, U>([](T a, U by) { return shift_left(a, by); });
  if (opcode == "shr") return lanewise<T, U>([](T a, U by) { return shift_right(a, by); });
  return {};
}

// These are rare, so one form on 64 bits serves every type.
Action bit_fields(Instruction& instruction) {
  using U = uint64_t;
  const std::string& opcode = instruction.opcode;
  const Type type = instruction.types[0];
  const auto own = [type](U a) { return extend(a, type); };
  if (opcode == "popc") return lanewise<U>([=](U a) { return __builtin_popcountll(own(a)); });
  if (opcode == "clz") return lanewise<U>([=](U a) { return type.bits - bit_length(own(a)); });
  if (opcode == "bfind" && type.kind == 'u') {
    return lanewise<U>([=, as_shift = instruction.take("shiftamt")](U a) {
      const uint32_t length = bit_length(own(a));
      return as_shift && length ? type.bits - length : length - 1;
    });
  }
  if (opcode == "brev") {
    return lanewise<U>([=](U a) {
      U reversed = 0;
      for (int i = 0; i < type.bits; ++i) reversed = reversed << 1 | (a >> i & 1);
      return reversed;
    });
  }
  if (opcode == "bfe") {
    return lanewise<U, uint8_t, uint8_t>([=](U a, int start, int length) -> U {
      const U field = type.kind == 's' ? shift_right<int64_t>(own(a), start)  //
                                       : shift_right(own(a), start);
      return length ? extend(field, {type.kind, std::min(length, 64)}) : 0;
    });
  }
  if (opcode == "bfi") {
    return lanewise<U, U, uint8_t, uint8_t>([](U field, U base, int start, int length) {
      const U place = shift_left(low_bits(length), start);
      return (base & ~place) | (shift_left(field, start) & place);
    });
  }
  if (opcode == "shf") {
    const bool left = instruction.take_one({"l", "r"}) == "l";
    const bool wraps = instruction.take_one({"wrap", "clamp"}) == "wrap";
    return lanewise<uint32_t, uint32_t, uint32_t>([=](U low, U high, uint32_t by) -> uint32_t {
      by = wraps ? by % 32 : std::min(by, 32u);
      return (high << 32 | low) >> (left ? 32 - by : by);
    });
  }
  if (opcode == "lop3") {
    return lanewise<uint32_t, uint32_t, uint32_t, uint8_t>([](U a, U b, U c, int table) {
      uint32_t result = 0;
      for (int row = 0; row < 8; ++row) {
        if (table >> row & 1)
          result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      }
      return result;
    });
  }
  return {};
}

}  // namespace

Action decode_integer(Instruction& instruction) {
  if (instruction.types.size() != 1 || instruction.types[0].is_float()) return {};
  return with_integer(instruction.types[0], [&](auto zero) {
    Action action = arithmetic<decltype(zero)>(instruction);
    if (!action) action = bitwise<decltype(zero)>(instruction);
    return action ? action : bit_fields(instruction);
  });
}

}  // namespace emulator
