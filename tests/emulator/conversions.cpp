// cvt, between any two scalar types.
#include <cmath>

#include "warp.h"

namespace emulator {
namespace {

// It holds every value of every type exactly, so a conversion rounds only once.
using Exact = long double;

// Rounds to an integer by the second letter of .rn, .rz, .rm or .rp.
Exact round_by(char rounding, Exact a) {
  if (rounding == 'z') return std::trunc(a);
  if (rounding == 'm') return std::floor(a);
  return rounding == 'p' ? std::ceil(a) : std::nearbyint(a);
}

// The fields of float16 or bfloat16.
struct HalfFormat {
  explicit HalfFormat(Type type)
      : mantissa(type.kind == 'h' ? 7 : 10),
        least_exponent(type.kind == 'h' ? -126 : -14),
        infinity(0x7fff >> mantissa << mantissa) {}

  Exact decode(uint64_t bits) const {
    const int size = bits & 0x7fff, steps = std::max((size >> mantissa) - 1, 0);
    const Exact finite = std::ldexp(size - (steps << mantissa), least_exponent + steps - mantissa);
    const Exact magnitude = size < infinity ? finite : size == infinity ? INFINITY : NAN;
    return bits & 0x8000 ? -magnitude : magnitude;
  }

  uint64_t encode(double a) const {
    if (a != a) return 0x7fff;
    const double size = std::min(std::fabs(a), 0x1p200);
    const int exponent = size ? std::max(std::ilogb(size), least_exponent) : least_exponent;
    const int digits = std::nearbyint(std::ldexp(size, mantissa - exponent));
    const int bits = std::min(((exponent - least_exponent) << mantissa) + digits, infinity);
    return std::signbit(a) ? bits | 0x8000 : bits;
  }

  int mantissa, least_exponent, infinity;
};

Exact decode(uint64_t bits, Type type) {
  if (type.kind == 's') return static_cast<int64_t>(extend(bits, type));
  if (!type.is_float()) return extend(bits, type);
  if (type.bits == 16) return HalfFormat(type).decode(bits);
  return type.bits == 32 ? from_bits<float>(bits) : from_bits<double>(bits);
}

// Integers saturate, and take NaN as zero.
uint64_t encode(Exact a, Type type) {
  if (type.is_float()) {
    if (type.bits == 16) return HalfFormat(type).encode(a);
    return type.bits == 32 ? to_bits<float>(a) : to_bits<double>(a);
  }
  const Exact end = std::ldexp(Exact{1}, type.bits - (type.kind == 's'));
  a = a != a ? 0 : std::clamp(a, type.kind == 's' ? -end : 0, end - 1);
  return a < 0 ? static_cast<int64_t>(a) : static_cast<uint64_t>(a);
}

}  // namespace

Action decode_conversion(Instruction& instruction) {
  if (instruction.opcode != "cvt" || instruction.types.size() != 2) return {};
  const Type to = instruction.types[0], from = instruction.types[1];
  const bool saturates = instruction.take("sat"), flushes = instruction.take("ftz");
  const std::string_view to_integer = instruction.take_one({"rni", "rzi", "rmi", "rpi"});
  instruction.take("rn");
  // The first three are short cuts.
  if (!to.is_float() && !from.is_float() && !saturates) {
    return lanewise<uint64_t>([=](uint64_t a) { return extend(extend(a, from), to); });
  }
  if (instruction.text == "cvt.f64.f32") return lanewise<float>([](double a) { return a; });
  if (instruction.text == "cvt.rn.f32.f64") return lanewise<double>([](float a) { return a; });
  return lanewise<uint64_t>([=](uint64_t bits) {
    Exact a = decode(bits, from);
    if (flushes && std::fabs(a) < std::numeric_limits<float>::min()) a *= 0;
    if (!to_integer.empty()) a = round_by(to_integer[1], a);
    if (saturates && to.is_float()) a = a > 0 ? std::min<Exact>(a, 1) : 0;
    return encode(a, to);
  });
}

}  // namespace emulator
