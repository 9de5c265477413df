#include "tests/cuda/model/ptx/opcodes.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>

#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/ptx/words.hpp"

namespace cuda_model::ptx {

void bind(std::string_view name, Instruction& instruction) {
  using enum Instruction::Flow;
  static constexpr auto control = std::to_array<Opcode>({
      {"bra", "uni", nullptr, branch},
      {"ret", "", nullptr, exit},
      {"bar", "sync", nullptr, barrier},
  });
  const Type type = instruction.source_type;
  std::span<const Opcode> arithmetic;
  if (!type.is_floating()) arithmetic = integer_opcodes();
  if (type.is_floating() && type.bits >= 32) arithmetic = floating_opcodes();

  for (const std::span<const Opcode> table :
       {std::span<const Opcode>{control}, data_opcodes(), arithmetic}) {
    for (const Opcode& opcode : table) {
      const auto is_allowed = [&](const std::string& word) {
        return is_among(word, opcode.modifiers);
      };
      if (opcode.name != name || !std::ranges::all_of(instruction.modifiers, is_allowed)) continue;
      instruction.execute = opcode.execute;
      instruction.flow = opcode.flow;
      return;
    }
  }
  fault("this instruction is not modelled: ", instruction.text);
}

}  // namespace cuda_model::ptx
