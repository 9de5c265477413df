#include "tests/cuda/model/ptx/parser.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"

#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/ptx/opcodes.hpp"
#include "tests/cuda/model/ptx/words.hpp"

namespace cuda_model::ptx {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

std::string without_comments(std::string_view text) {
  std::string code;
  for (const std::string_view line : split(text, "\n"))
    code.append(line.substr(0, line.find("//"))) += ' ';
  return code;
}

std::optional<Type> type_named(std::string_view word) {
  using enum Type::Kind;
  if (word == "pred") return Type{unsigned_integer, 1};
  if (word == "bf16") return Type{brain_floating, 16};
  const std::size_t kind = std::string_view{"busf"}.find(word.front());
  if (kind == nowhere || !is_among(word.substr(1), "8 16 32 64")) return std::nullopt;
  constexpr std::array kinds{unsigned_integer, unsigned_integer, signed_integer, floating};
  return Type{kinds[kind], static_cast<unsigned>(std::stoul(std::string{word.substr(1)}))};
}

class Parser {
 public:
  Parser() {
    for (const char* name : {"%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "_"}) declare(name);
  }

  Kernel parse(std::string_view parameters, std::string_view body) && {
    for (const std::string_view declaration : split(parameters, ",")) {
      if (declaration.find(".param") == nowhere) continue;
      kernel_.parameters.push_back(place(declaration, kernel_.parameter_bytes));
    }
    for (const std::string_view statement : split(body, ";")) read_statement(statement);
    for (const auto& [index, label] : branches_) kernel_.code[index].target = labels_.at(label);
    return std::move(kernel_);
  }

 private:
  Slot declare(std::string_view name, std::uint64_t value = 0xbad0'bad0'bad0'bad0) {
    slots_.insert_or_assign(std::string{name}, kernel_.initial_values.size());
    kernel_.initial_values.push_back(value);
    return kernel_.initial_values.size() - 1;
  }

  /// `.reg .b32 %r<9>` declares `%r0` to `%r8`, and `.reg .b16 a, b` those two.
  void declare_registers(std::string_view declaration) {
    for (const std::string_view word : split(declaration, " \t,")) {
      if (word.starts_with('.')) continue;
      const std::size_t bracket = word.find('<');
      if (bracket == nowhere) {
        declare(word);
      } else {
        families_.emplace(word.substr(0, bracket));
      }
    }
  }

  Slot slot_of(std::string_view word) {
    const std::string name{word};
    if (const auto known = slots_.find(name); known != slots_.end()) return known->second;
    if (name.starts_with("0f") || name.starts_with("0d"))
      return declare(name, std::stoull(name.substr(2), nullptr, 16));
    if (name.find_first_of("-0123456789") == 0) return declare(name, std::stoull(name, nullptr, 0));
    if (!families_.contains(name.substr(0, name.find_last_not_of("0123456789") + 1))) {
      fault("the operand ", name, " is not modelled");
    }
    return declare(name);
  }

  /// Lays out a symbol such as `.shared .align 4 .b8 tile[1024]` at `end`, which it advances.
  Extent place(std::string_view declaration, std::size_t& end) {
    const std::vector<std::string_view> words = split(declaration, " \t");
    const std::vector<std::string_view> name = split(words.back(), "[]");
    std::size_t alignment = 0;
    std::size_t element = 0;
    for (std::size_t i = 0; i + 1 < words.size() && element == 0; ++i) {
      if (words[i] == ".align") alignment = std::stoul(std::string{words[++i]});
      if (words[i].size() > 1)
        element = type_named(words[i].substr(1)).value_or(Type{.bits = 0}).bits / 8;
    }
    const Extent extent{ddp::detail::round_up(end, std::max(alignment, element)),
                        element * (name.size() > 1 ? std::stoul(std::string{name[1]}) : 1)};
    declare(name.front(), extent.offset);
    end = extent.offset + extent.bytes;
    return extent;
  }

  void read_statement(std::string_view text) {
    while (true) {
      text.remove_prefix(std::min(text.find_first_not_of(" \t{}"), text.size()));
      if (!text.starts_with('$')) break;
      labels_.emplace(text.substr(0, text.find(':')), kernel_.code.size());
      text.remove_prefix(text.find(':') + 1);
    }
    if (text.empty() || text.starts_with(".pragma")) return;
    if (text.starts_with(".reg")) return declare_registers(text);
    if (text.starts_with(".shared")) {
      place(text, kernel_.shared_bytes);
    } else {
      kernel_.code.push_back(read_instruction(text));
    }
  }

  Instruction read_instruction(std::string_view text) {
    Instruction instruction{.text = std::string{text}};
    if (text.starts_with('@')) {
      const std::string_view guard = take_word(text);
      instruction.is_guard_negated = guard[1] == '!';
      instruction.guard = slot_of(guard.substr(instruction.is_guard_negated ? 2 : 1));
    }
    const std::vector<std::string_view> opcode = split(take_word(text), ".");
    for (const std::string_view word : std::span{opcode}.subspan(1)) {
      if (const std::optional<Type> type = type_named(word)) {
        if (instruction.type.kind == Type::Kind::none) instruction.type = *type;
        instruction.source_type = *type;
      } else {
        instruction.modifiers.emplace_back(word);
      }
    }
    bind(opcode.front(), instruction);
    if (instruction.flow == Instruction::Flow::branch) {
      branches_.emplace_back(kernel_.code.size(), take_word(text));
    } else {
      read_operands(text, instruction);
    }
    return instruction;
  }

  /// An operand is `a`, `a|b`, `{a, b}` or `[a+8]`.
  void read_operands(std::string_view text, Instruction& instruction) {
    for (std::size_t start = 0; (start = text.find_first_not_of(" \t,")) != nowhere;) {
      text.remove_prefix(start);
      std::string_view operand = text.substr(0, text.find(text.starts_with('{') ? '}' : ','));
      text.remove_prefix(std::min(operand.size() + 1, text.size()));
      if (const std::size_t plus = operand.find('+'); plus != nowhere) {
        instruction.displacement = std::stoll(std::string{operand.substr(plus + 1)});
        operand = operand.substr(0, plus);
      }
      std::vector<Slot>& slots = instruction.operands.emplace_back();
      for (const std::string_view word : split(operand, " \t,{}[]|"))
        slots.push_back(slot_of(word));
    }
  }

  Kernel kernel_;
  std::unordered_map<std::string, Slot> slots_;
  std::unordered_set<std::string> families_;
  std::unordered_map<std::string, std::size_t> labels_;
  std::vector<std::pair<std::size_t, std::string>> branches_;
};

}  // namespace

Kernel parse(std::string_view module, const std::string& name) {
  const std::size_t entry = module.find(".entry " + name + "(");
  if (entry == nowhere) fault("there is no PTX for ", name);
  const std::string code =
      without_comments(module.substr(entry, module.find(".entry ", entry + 1) - entry));
  const std::string_view text = code;
  const std::size_t parameters = text.find('(') + 1;
  const std::size_t body = text.find('{');
  return Parser{}.parse(text.substr(parameters, text.find(')') - parameters),
                        text.substr(body, text.rfind('}') - body));
}

}  // namespace cuda_model::ptx
