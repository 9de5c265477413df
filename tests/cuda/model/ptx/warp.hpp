#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "tests/cuda/model/memory.hpp"
#include "tests/cuda/model/ptx/kernel.hpp"
#include "tests/cuda/model/vector_clock.hpp"

namespace cuda_model::ptx {

/// What an instruction can reach.
struct Warp {
  std::span<Register> registers;
  std::span<const std::byte> parameters;
  std::span<std::byte> shared;
  AddressSpace* global = nullptr;
  const Actor* actor = nullptr;

  /// An operand that the instruction lacks is a register of scrap.
  [[nodiscard]] Register& operand(const Instruction& instruction, std::size_t index) const {
    return registers[index < instruction.operands.size() ? instruction.operands[index].front()
                                                         : Slot{scrap_slot}];
  }
};

void for_each_lane(LaneMask lanes, auto action) {
  for (; lanes != 0; lanes &= lanes - 1) action(static_cast<std::size_t>(std::countr_zero(lanes)));
}

/// Sets the first operand to `function` of the next three, in each lane.
void map_lanes(const Instruction& instruction, Warp& warp, LaneMask lanes, auto function) {
  std::uint64_t* result = warp.operand(instruction, 0).data();
  const std::uint64_t* a = warp.operand(instruction, 1).data();
  const std::uint64_t* b = warp.operand(instruction, 2).data();
  const std::uint64_t* c = warp.operand(instruction, 3).data();
  for_each_lane(lanes,
                [&](std::size_t lane) { result[lane] = function(a[lane], b[lane], c[lane]); });
}

/// The number in a register's low bits.
template <std::floating_point T>
T as(std::uint64_t bits) {
  return std::bit_cast<T>(
      static_cast<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>(bits));
}

inline std::uint64_t bits_of(float number) { return std::bit_cast<std::uint32_t>(number); }
inline std::uint64_t bits_of(double number) { return std::bit_cast<std::uint64_t>(number); }

}  // namespace cuda_model::ptx
