#pragma once

#include <span>
#include <string_view>

#include "tests/cuda/model/ptx/kernel.hpp"

namespace cuda_model::ptx {

struct Opcode {
  std::string_view name;
  /// All that it may have. Any other is a fault, so that none is ignored by mistake.
  std::string_view modifiers;
  void (*execute)(const Instruction&, Warp&, LaneMask) = nullptr;
  Instruction::Flow flow = Instruction::Flow::next;
};

std::span<const Opcode> integer_opcodes();
std::span<const Opcode> floating_opcodes();
/// Those that move or convert data of any type.
std::span<const Opcode> data_opcodes();

/// Gives an instruction, whose types and modifiers are known, its behaviour.
void bind(std::string_view name, Instruction& instruction);

}  // namespace cuda_model::ptx
