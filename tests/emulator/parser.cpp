// Turns one kernel's PTX text into instructions.
#include <map>
#include <optional>

#include "memory.h"
#include "program.h"

namespace emulator {
namespace {

using Words = std::vector<std::string>;

Words split(std::string_view text, const char* separators) {
  Words words;
  size_t start = text.find_first_not_of(separators);
  while (start != text.npos) {
    const size_t end = text.find_first_of(separators, start);
    words.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

std::optional<Type> parse_type(const std::string& word) {
  if (word == "pred") return Type{'p', 1};
  if (word == "bf16") return Type{'h', 16};
  const bool sized = word.size() > 1 && word.find_first_not_of("0123456789", 1) == word.npos;
  if (!sized || word.find_first_of("subf") != 0) return std::nullopt;
  return Type{word[0], std::stoi(word.substr(1))};
}

uint64_t parse_number(const std::string& word) {
  const bool float_bits = word.size() > 2 && word[0] == '0' && (word[1] == 'f' || word[1] == 'd');
  return float_bits ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
}

class Parser {
 public:
  void read_line(std::string_view text, int line) {
    for (const std::string& piece : split(text.substr(0, text.find("//")), ";")) {
      const size_t start = piece.find_first_not_of(" \t{})");
      for (const char brace : piece.substr(0, start)) {
        if (brace == '{') shadowed_.emplace_back();
        if (brace == '}') close_scope();
      }
      if (start == piece.npos) continue;
      const std::string statement = piece.substr(start);
      const Words words = split(statement, " \t,[]<>");
      if (words[0].back() == ':') {
        labels_[words[0].substr(0, words[0].size() - 1)] = kernel_.code.size();
      } else if (statement[0] == '.') {
        declare(words, statement.find('<') != statement.npos);
      } else {
        add_instruction(statement, line);
      }
    }
  }

  Kernel finish() {
    for (const auto& [at, label] : branches_) kernel_.code[at].target = labels_.at(label);
    find_joins(kernel_.code);
    return std::move(kernel_);
  }

 private:
  // Inline assembly declares registers in a scope of its own, and may reuse the kernel's names.
  void close_scope() {
    for (auto& [name, outer] : shadowed_.back()) {
      names_.erase(name);
      names_.insert(std::move(outer));
    }
    shadowed_.pop_back();
  }

  void declare(const Words& words, bool numbered) {
    if (words[0] == ".maxntid") kernel_.max_threads = std::stoi(words[1]);
    if (words[0] == ".param") {
      const auto variable = place(words, kernel_.parameter_bytes);
      kernel_.parameters.push_back(variable);
    }
    if (words[0] == ".shared") place(words, kernel_.static_shared_bytes);
    if (words[0] == ".local") place(words, kernel_.local_bytes);
    if (words[0] != ".reg") return;
    const bool wide = words[1].find("64") != std::string::npos;
    if (numbered) {
      wide_prefixes_[words[2]] = wide;
    } else {
      for (size_t i = 2; i < words.size(); ++i) {
        shadowed_.back().emplace_back(words[i], names_.extract(words[i]));
        names_[words[i]] = allocate(wide);
      }
    }
  }

  // Lays out ".space [.align N] .type [attributes] name[count]" after the `used` bytes.
  Kernel::Parameter place(const Words& words, size_t& used) {
    const bool aligned = words[1] == ".align", array = std::isdigit(words.back()[0]);
    const size_t size = parse_type(words[aligned ? 3 : 1].substr(1)).value().bits / 8;
    const size_t alignment = aligned ? std::stoul(words[2]) : size;
    const size_t offset = (used + alignment - 1) / alignment * alignment;
    used = offset + size * (array ? std::stoul(words.back()) : 1);
    names_[words[words.size() - 1 - array]] = constant(offset);
    return {offset, used - offset};
  }

  void add_instruction(const std::string& statement, int line) {
    Instruction instruction{};
    instruction.line = line;
    const Words words = split(statement, " \t");
    instruction.guarded = words[0][0] == '@';
    if (instruction.guarded) instruction.guard = operand(words[0].substr(1));
    instruction.text = words[instruction.guarded];
    const Words parts = split(instruction.text, ".");
    instruction.opcode = parts[0];
    for (size_t i = 1; i < parts.size(); ++i) {
      if (const auto type = parse_type(parts[i])) {
        instruction.types.push_back(*type);
      } else {
        instruction.modifiers.push_back(parts[i]);
      }
    }

    const size_t name_at = instruction.guarded ? words[0].size() : 0;
    const std::string rest =
        statement.substr(statement.find(instruction.text, name_at) + instruction.text.size());
    if (instruction.opcode == "bra" || instruction.opcode == "ret" ||
        instruction.opcode == "exit") {
      instruction.take("uni");
      instruction.control = instruction.opcode == "bra" ? Control::kBranch : Control::kExit;
      if (instruction.opcode == "bra") branches_[kernel_.code.size()] = words.back();
    } else {
      read_operands(rest, instruction);
      decode(instruction);
    }
    kernel_.code.push_back(std::move(instruction));
  }

  void read_operands(const std::string& text, Instruction& instruction) {
    const char* const separators = " \t,{}[]|";
    for (const std::string& word : split(text, separators)) {
      const size_t plus = word.find('+');
      if (plus != word.npos) instruction.offset = std::stoll(word.substr(plus + 1));
      instruction.operands.push_back(operand(word.substr(0, plus)));
    }
    const bool vector_first = text.find('{') < text.find(',');
    const std::string first = text.substr(0, text.find(vector_first ? '}' : ','));
    instruction.first_group = split(first, separators).size();
  }

  static void decode(Instruction& instruction) {
    for (const auto family : {decode_move, decode_conversion, decode_comparison, decode_memory,
                              decode_collective, decode_float, decode_integer}) {
      if (!instruction.action) instruction.action = family(instruction);
    }
    if (!instruction.action || !instruction.modifiers.empty()) throw Unsupported(instruction.text);
  }

  Operand operand(const std::string& word) {
    if (word[0] == '!') return {operand(word.substr(1)).plane, false, true};
    if (std::isdigit(word[0]) || word[0] == '-') return constant(parse_number(word));
    if (const auto known = names_.find(word); known != names_.end()) return known->second;
    if (word == "_") return allocate(true);
    if (word.find("shared_memory") != word.npos) return constant(kDynamicShared);
    const auto family = wide_prefixes_.find(word.substr(0, word.find_first_of("0123456789")));
    if (family == wide_prefixes_.end()) throw Unsupported("the name " + word);
    return names_[word] = allocate(family->second);
  }

  Operand constant(uint64_t value) {
    const auto [found, is_new] = constants_.try_emplace(value);
    if (is_new) {
      found->second = allocate(true);
      kernel_.constants.push_back({found->second.plane, value});
    }
    return found->second;
  }

  Operand allocate(bool wide) {
    const Operand fresh{kernel_.planes, wide};
    kernel_.planes += 1 + wide;
    return fresh;
  }

  using Names = std::map<std::string, Operand>;

  Kernel kernel_;
  Names names_ = {{"%tid.x", {kThread}},
                  {"%laneid", {kLane}},
                  {"%ntid.x", {kBlockSize}},
                  {"%ctaid.x", {kBlock}},
                  {"%nctaid.x", {kGridSize}}};
  std::vector<std::vector<std::pair<std::string, Names::node_type>>> shadowed_;  // by scope
  std::map<std::string, bool> wide_prefixes_;
  std::map<uint64_t, Operand> constants_;
  std::map<std::string, int> labels_;
  std::map<int, std::string> branches_;
};

}  // namespace

Kernel parse(std::string_view module, const std::string& name) {
  const size_t entry = module.find(".entry " + name + "(");
  if (entry == module.npos) throw Unsupported("the build holds no PTX for " + name);
  const size_t next_entry = std::min(module.find(".entry ", entry + 1), module.size());
  const size_t end = module.rfind('}', next_entry);
  int line = 1 + std::count(module.begin(), module.begin() + entry, '\n');
  Parser parser;
  for (size_t at = module.find('\n', entry); at < end;) {
    const size_t next = std::min(module.find('\n', at + 1), end);
    parser.read_line(module.substr(at + 1, next - at - 1), ++line);
    at = next;
  }
  return parser.finish();
}

}  // namespace emulator
