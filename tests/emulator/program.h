// A kernel as the parser leaves it, ready to run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace emulator {

constexpr int kLanes = 32;

// One bit for each lane.
using Mask = uint32_t;
constexpr Mask kAllLanes = ~Mask{0};

// Something that the kernel did wrong.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

// Valid PTX that the emulator has not been taught. harness.py knows it by these words.
struct Unsupported : std::runtime_error {
  explicit Unsupported(const std::string& what) : runtime_error("unsupported PTX: " + what) {}
};

// .s32 is {'s', 32}. The other kinds are u, b and f, with p for .pred and h for .bf16.
struct Type {
  char kind;
  int bits;

  bool is_float() const { return kind == 'f' || kind == 'h'; }
};

// A register holds a plane of 32 bits for each lane, and a wide one holds two. Constants, addresses
// of variables and special registers all live in planes too.
struct Operand {
  uint32_t plane;
  bool wide = false;
  bool negated = false;
};

// What the warps that ran one instruction did, added up.
struct Counts {
  uint64_t runs = 0;
  uint64_t wavefronts = 0, conflicts = 0;  // shared memory; conflicts are the avoidable wavefronts
  uint64_t sectors = 0, cache_lines = 0;   // global memory
};

struct Warp;
struct Instruction;
using Action = std::function<void(Warp&, Instruction&, Mask)>;

enum class Control { kNone, kBranch, kExit, kBarrier };

struct Instruction {
  int line;
  std::string text;                    // "ld.global.v4.f32"
  std::string opcode;                  // "ld"
  std::vector<std::string> modifiers;  // those that no decoder has taken yet
  std::vector<Type> types;
  std::vector<Operand> operands;  // with vectors laid flat
  int first_group = 0;            // how many of them come before the first comma
  int64_t offset = 0;             // of the address
  bool guarded = false;
  Operand guard{};

  Control control = Control::kNone;
  int target = 0;
  int join = 0;  // where lanes that part here meet again
  Action action;
  Counts counts;

  // Whether it has this modifier. One that nothing takes makes the instruction unsupported.
  bool take(std::string_view modifier) {
    const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    if (found == modifiers.end()) return false;
    modifiers.erase(found);
    return true;
  }

  // The one of these that it has, or "".
  std::string_view take_one(std::initializer_list<std::string_view> choices) {
    for (const std::string_view choice : choices) {
      if (take(choice)) return choice;
    }
    return "";
  }
};

// The first planes of every warp.
enum Special : uint32_t { kThread, kLane, kBlockSize, kBlock, kGridSize, kSpecials };

struct Kernel {
  struct Parameter {
    size_t offset, bytes;
  };
  struct Constant {
    uint32_t plane;
    uint64_t value;
  };

  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::vector<Constant> constants;
  uint32_t planes = kSpecials;
  size_t parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
  int max_threads = 1024;
};

// Finds the kernel of this name in a module's PTX.
Kernel parse(std::string_view module, const std::string& name);

// Sets each instruction's `join`.
void find_joins(std::vector<Instruction>& code);

// Each gives the instruction's action, or none if the instruction is not of its family.
Action decode_move(Instruction& instruction);
Action decode_integer(Instruction& instruction);
Action decode_float(Instruction& instruction);
Action decode_conversion(Instruction& instruction);
Action decode_comparison(Instruction& instruction);
Action decode_collective(Instruction& instruction);
Action decode_memory(Instruction& instruction);

}  // namespace emulator
