// Instructions that move bits without reading them as numbers.
#include "warp.h"

namespace emulator {
namespace {

// mov d, {a, b}
void pack(Warp& warp, Instruction& instruction, Mask mask) {
  const int parts = instruction.operands.size() - 1, bits = instruction.types[0].bits / parts;
  Lanes<uint64_t> whole{};
  for (int i = 0; i < parts; ++i) {
    const auto part = warp.read<uint64_t>(instruction.operands[1 + i]);
    for (int lane = 0; lane < kLanes; ++lane) {
      whole[lane] |= extend(part[lane], {'u', bits}) << i * bits;
    }
  }
  warp.write(instruction.operands[0], whole, mask);
}

// mov {a, b}, d
void unpack(Warp& warp, Instruction& instruction, Mask mask) {
  const int parts = instruction.first_group;
  auto whole = warp.read<uint64_t>(instruction.operands[parts]);
  for (int i = 0; i < parts; ++i) {
    warp.write(instruction.operands[i], whole, mask);
    for (uint64_t& rest : whole) rest >>= instruction.types[0].bits / parts;
  }
}

// Each digit of `choice` picks a byte of b:a, and its top bit spreads that byte's sign.
uint32_t permute(uint32_t a, uint32_t b, uint32_t choice) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const int8_t byte = (choice & 4 ? b : a) >> (choice & 3) * 8;
    result |= static_cast<uint32_t>(static_cast<uint8_t>(choice & 8 ? byte >> 7 : byte)) << i * 8;
  }
  return result;
}

template <class T>
Action copy_or_select(const std::string& opcode) {
  if (opcode == "mov") return lanewise<T>([](T a) { return a; });
  return lanewise<T, T, uint32_t>([](T a, T b, uint32_t first) { return first & 1 ? a : b; });
}

}  // namespace

Action decode_move(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "prmt") {
    return lanewise<uint32_t, uint32_t, uint32_t>([](auto... all) { return permute(all...); });
  }
  if (opcode != "mov" && opcode != "selp") return {};
  if (instruction.first_group > 1) return unpack;
  if (opcode == "mov" && instruction.operands.size() > 2) return pack;
  return instruction.types.at(0).bits == 64 ? copy_or_select<uint64_t>(opcode)
                                            : copy_or_select<uint32_t>(opcode);
}

}  // namespace emulator
