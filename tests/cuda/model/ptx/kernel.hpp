/// A kernel of PTX, NVIDIA's virtual instruction set, ready to be interpreted.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cuda_model::ptx {

inline constexpr int warp_size = 32;

/// A set of a warp's threads.
using LaneMask = std::uint32_t;

/// The index of a register. Constants and the addresses of symbols get registers too.
using Slot = std::size_t;

/// Every kernel's first registers.
enum FixedSlot : std::uint8_t {
  thread_slot,
  block_size_slot,
  block_slot,
  grid_size_slot,
  scrap_slot
};

struct Type {
  enum class Kind : std::uint8_t {
    none,
    unsigned_integer,
    signed_integer,
    floating,
    brain_floating
  };

  Kind kind = Kind::none;
  unsigned bits = 64;

  [[nodiscard]] bool is_signed() const { return kind == Kind::signed_integer; }
  [[nodiscard]] bool is_floating() const { return kind >= Kind::floating; }

  /// The low bits of a register, extended to 64 as this type is.
  [[nodiscard]] std::uint64_t extend(std::uint64_t value) const {
    const std::uint64_t top = value << (64 - bits);
    return is_signed() ? static_cast<std::uint64_t>(static_cast<std::int64_t>(top) >> (64 - bits))
                       : top >> (64 - bits);
  }
};

struct Warp;

struct Instruction {
  enum class Flow : std::uint8_t { next, branch, exit, with_whole_warp, barrier };

  std::string text;
  Flow flow = Flow::next;
  void (*execute)(const Instruction&, Warp&, LaneMask) = nullptr;
  /// The opcode's words after the first that are not types: `rn`, `global`, `lt`.
  std::vector<std::string> modifiers{};
  /// Of the result, and of the source if that differs.
  Type type{};
  Type source_type{};
  /// One register each, or several for a vector.
  std::vector<std::vector<Slot>> operands{};
  /// What an address adds to its register.
  std::int64_t displacement = 0;
  std::optional<Slot> guard{};
  bool is_guard_negated = false;
  std::size_t target = 0;

  [[nodiscard]] bool has(std::string_view modifier) const {
    return std::find(modifiers.begin(), modifiers.end(), modifier) != modifiers.end();
  }
};

struct Extent {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

using Register = std::array<std::uint64_t, warp_size>;

struct Kernel {
  std::vector<Instruction> code;
  std::vector<std::uint64_t> initial_values;
  std::vector<Extent> parameters;
  std::size_t parameter_bytes = 0;
  std::size_t shared_bytes = 0;
  /// A set for each warp of a block, kept between launches.
  std::vector<std::vector<Register>> registers;
};

}  // namespace cuda_model::ptx
