// PTX's instructions that move and convert data.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "ddp/half.hpp"

#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/ptx/opcodes.hpp"
#include "tests/cuda/model/ptx/warp.hpp"

namespace cuda_model::ptx {
namespace {

using Word = std::uint64_t;

/// The bytes of a load or a store. A generic address counts as a global one.
class Location {
 public:
  Location(const Instruction& instruction, const Warp& warp, std::size_t address_operand,
           std::size_t elements)
      : instruction_{&instruction},
        warp_{&warp},
        addresses_{&warp.operand(instruction, address_operand)},
        bytes_{elements * instruction.type.bits / 8},
        is_shared_{instruction.has("shared")},
        is_parameter_{instruction.has("param")} {}

  [[nodiscard]] const std::byte* to_read(std::size_t lane) const {
    return is_parameter_ ? within(warp_->parameters, address(lane)) : reach(lane, Access::read);
  }

  [[nodiscard]] std::byte* reach(std::size_t lane, Access access) const {
    if (is_shared_) return within(warp_->shared, address(lane));
    return warp_->global->reach(std::bit_cast<const void*>(address(lane)), bytes_, access,
                                *warp_->actor);
  }

 private:
  [[nodiscard]] Word address(std::size_t lane) const {
    const Word sum = (*addresses_)[lane] + static_cast<Word>(instruction_->displacement);
    if ((sum & (bytes_ - 1)) != 0)
      fault(warp_->actor->name, " is misaligned: ", instruction_->text);
    return is_shared_ ? static_cast<std::uint32_t>(sum) : sum;
  }

  template <class Byte>
  [[nodiscard]] Byte* within(std::span<Byte> space, Word offset) const {
    if (offset >= space.size() || bytes_ > space.size() - offset) {
      fault(warp_->actor->name, " is out of bounds: ", instruction_->text);
    }
    return space.data() + offset;
  }

  const Instruction* instruction_;
  const Warp* warp_;
  const Register* addresses_;
  std::size_t bytes_;
  bool is_shared_;
  bool is_parameter_;
};

/// Four bytes are the usual case. Atomically, since a volatile load may meet the host's store.
Word read_word(const std::byte* from, std::size_t bytes) {
  if (bytes == 4)
    return __atomic_load_n(reinterpret_cast<const std::uint32_t*>(from), __ATOMIC_RELAXED);
  Word word = 0;
  std::memcpy(&word, from, bytes);
  return word;
}

void load(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const std::vector<Slot>& elements = instruction.operands[0];
  const Location location{instruction, warp, 1, elements.size()};
  const std::size_t bytes = instruction.type.bits / 8;
  for_each_lane(lanes, [&](std::size_t lane) {
    const std::byte* from = location.to_read(lane);
    for (const Slot slot : elements) {
      warp.registers[slot][lane] =
          instruction.type.extend(read_word(std::exchange(from, from + bytes), bytes));
    }
  });
}

void store(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const std::vector<Slot>& elements = instruction.operands[1];
  const Location location{instruction, warp, 0, elements.size()};
  const std::size_t bytes = instruction.type.bits / 8;
  for_each_lane(lanes, [&](std::size_t lane) {
    std::byte* to = location.reach(lane, Access::write);
    for (const Slot slot : elements)
      std::memcpy(std::exchange(to, to + bytes), &warp.registers[slot][lane], bytes);
  });
}

/// The sum of `float`s, or the sum or the maximum of unsigned 64-bit integers.
void atomic(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const Type type = instruction.type;
  const bool adds = instruction.has("add");
  if (type.is_floating() ? type.bits != 32 || !adds : type.bits != 64 || type.is_signed())
    fault("not modelled: ", instruction.text);
  const Location location{instruction, warp, 1, 1};
  for_each_lane(lanes, [&](std::size_t lane) {
    std::byte* place = location.reach(lane, Access::write);
    const Word old = read_word(place, type.bits / 8);
    const Word term = warp.operand(instruction, 2)[lane];
    Word result = adds ? old + term : std::max(old, term);
    if (type.is_floating()) result = bits_of(as<float>(old) + as<float>(term));
    std::memcpy(place, &result, type.bits / 8);
    warp.operand(instruction, 0)[lane] = old;
  });
}

/// Either side may be a vector of narrower registers, the lowest first.
void move(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const std::vector<Slot>& to = instruction.operands[0];
  const std::vector<Slot>& from = instruction.operands[1];
  const Type part{Type::Kind::unsigned_integer,
                  instruction.type.bits / static_cast<unsigned>(from.size())};
  const std::size_t stride = instruction.type.bits / to.size();
  for_each_lane(lanes, [&](std::size_t lane) {
    Word whole = 0;
    for (std::size_t i = 0; i < from.size(); ++i)
      whole |= part.extend(warp.registers[from[i]][lane]) << i * part.bits;
    for (std::size_t i = 0; i < to.size(); ++i) warp.registers[to[i]][lane] = whole >> i * stride;
  });
}

void select(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  map_lanes(instruction, warp, lanes,
            [](Word a, Word b, Word condition) { return (condition & 1U) != 0 ? a : b; });
}

/// `long double` holds every number of every type exactly.
long double decode(Type type, Word bits) {
  if (type.is_signed()) return static_cast<long double>(static_cast<std::int64_t>(bits));
  if (!type.is_floating()) return static_cast<long double>(bits);
  if (type.bits == 16) return std::bit_cast<ddp::float16>(static_cast<std::uint16_t>(bits));
  return type.bits == 32 ? as<float>(bits) : as<double>(bits);
}

Word encode(Type floating, long double number) {
  if (floating.bits == 16) return std::bit_cast<std::uint16_t>(ddp::float16{number});
  return floating.bits == 32 ? bits_of(static_cast<float>(number))
                             : bits_of(static_cast<double>(number));
}

void convert(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const Type to = instruction.type;
  const Type from = instruction.source_type;
  const bool saturates = instruction.has("sat");
  const bool is_brain =
      to.kind == Type::Kind::brain_floating || from.kind == Type::Kind::brain_floating;
  if (is_brain || (!to.is_floating() && (from.is_floating() || saturates)))
    fault("not modelled: ", instruction.text);
  map_lanes(instruction, warp, lanes, [&](Word source, Word /*unused*/, Word /*unused*/) {
    const Word bits = from.extend(source);
    if (!to.is_floating()) return to.extend(bits);
    const long double number = decode(from, bits);
    return encode(to, saturates ? std::fmin(std::fmax(number, 0.0L), 1.0L) : number);
  });
}

void shuffle_down(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const Register values = warp.operand(instruction, 1);
  for_each_lane(lanes, [&](std::size_t lane) {
    const auto word = [&](std::size_t operand) {
      return static_cast<std::uint32_t>(warp.operand(instruction, operand)[lane]);
    };
    if (word(3) != warp_size - 1 || word(4) != lanes) fault("a shuffle lacks threads of its warp");
    const std::size_t source = lane + word(2);
    const bool is_in_range = source < warp_size;
    warp.registers[instruction.operands[0].back()][lane] = is_in_range ? 1 : 0;
    warp.operand(instruction, 0)[lane] = values[is_in_range ? source : lane];
  });
}

}  // namespace

std::span<const Opcode> data_opcodes() {
  static constexpr auto table = std::to_array<Opcode>({
      {"ld", "global shared param volatile nc v2 v4", load},
      {"st", "global shared wb v2 v4", store},
      {"atom", "global add max", atomic},
      {"mov", "", move},
      {"cvta", "to global", move},
      {"selp", "", select},
      {"cvt", "rn sat", convert},
      {"shfl", "sync down", shuffle_down, Instruction::Flow::with_whole_warp},
  });
  return table;
}

}  // namespace cuda_model::ptx
