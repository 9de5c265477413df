// PTX's arithmetic, logic and comparisons.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/ptx/opcodes.hpp"
#include "tests/cuda/model/ptx/warp.hpp"

namespace cuda_model::ptx {
namespace {

using Word = std::uint64_t;

/// Operands are extended to 64 bits. A result's upper bits mean nothing: readers drop them.
template <auto function>
void integer(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const Type type = instruction.type;
  map_lanes(instruction, warp, lanes, [type](Word a, Word b, Word c) -> Word {
    return function(type, type.extend(a), type.extend(b), c);
  });
}

template <auto function>
void floating(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const auto in = [&]<class T>(T /*type*/) {
    map_lanes(instruction, warp, lanes, [](Word a, Word b, Word c) {
      return bits_of(static_cast<T>(function(as<T>(a), as<T>(b), as<T>(c))));
    });
  };
  instruction.type.bits == 32 ? in(float{}) : in(double{});
}

bool is_less(Type type, Word a, Word b) {
  return type.is_signed() ? static_cast<std::int64_t>(a) < static_cast<std::int64_t>(b) : a < b;
}

Word divide(Type type, Word a, Word b, Word /*unused*/) {
  if (b == 0) fault("a kernel divides by zero");
  return type.is_signed()
             ? static_cast<Word>(static_cast<std::int64_t>(a) / static_cast<std::int64_t>(b))
             : a / b;
}

/// A count beyond the width shifts everything out.
Word shift_right(Type type, Word a, Word b, Word /*unused*/) {
  const auto count = static_cast<std::uint32_t>(b);
  if (type.is_signed())
    return static_cast<Word>(static_cast<std::int64_t>(a) >> std::min(count, 63U));
  return count < 64 ? a >> count : 0;
}

Word shift_left(Type /*type*/, Word a, Word b, Word /*unused*/) {
  const auto count = static_cast<std::uint32_t>(b);
  return count < 64 ? a << count : 0;
}

/// Each of the selector's low four nibbles picks a byte of `b` and `a`.
Word permute(Type /*type*/, Word a, Word b, Word selector) {
  if ((selector & 0x8888U) != 0) fault("prmt's spreading of signs is not modelled");
  Word result = 0;
  for (unsigned i = 0; i < 4; ++i)
    result |= ((b << 32U | a) >> 8 * (selector >> 4 * i & 7U) & 0xffU) << 8 * i;
  return result;
}

void extract_field(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  map_lanes(instruction, warp, lanes, [&](Word a, Word start, Word length) {
    const Type field{instruction.type.kind, static_cast<unsigned>(length & 0xffU)};
    return field.extend(instruction.type.extend(a) >> (start & 0xffU));
  });
}

double multiply_add_down(double a, double b, double c) {
  const double exact = std::fma(a, b, c);  // Exact enough: only `expf` asks, on floats.
  const auto nearest = static_cast<float>(exact);
  return nearest > exact ? std::nextafter(nearest, -std::numeric_limits<float>::infinity())
                         : nearest;
}

/// `setp` writes a predicate, and `set` a word of ones.
void compare(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const std::string& test = instruction.modifiers.front();
  const bool if_less = test.starts_with('l') || test.starts_with("ne") || test == "num";
  const bool if_greater = test.starts_with('g') || test.starts_with("ne") || test == "num";
  const bool if_equal =
      (test[1] == 'e' && test[0] != 'n') || test.starts_with("eq") || test == "num";
  const bool if_unordered = test.ends_with('u') || test == "nan";
  const Type type = instruction.source_type;
  const auto holds = [&](auto a, auto b) {
    if (a < b) return if_less;
    if (a > b) return if_greater;
    return a == b ? if_equal : if_unordered;
  };
  map_lanes(instruction, warp, lanes, [&](Word a, Word b, Word /*unused*/) {
    bool result = false;
    if (type.is_floating()) {
      result =
          type.bits == 32 ? holds(as<float>(a), as<float>(b)) : holds(as<double>(a), as<double>(b));
    } else {
      result = holds(int{is_less(type, type.extend(b), type.extend(a))},
                     int{is_less(type, type.extend(a), type.extend(b))});
    }
    return result ? ~Word{0} : 0;
  });
}

constexpr std::string_view comparisons = "eq ne lt le gt ge equ neu ltu leu gtu geu num nan";

}  // namespace

std::span<const Opcode> integer_opcodes() {
  static constexpr auto table = std::to_array<Opcode>({
      {"add", "", integer<[](Type, Word a, Word b, Word) { return a + b; }>},
      {"sub", "", integer<[](Type, Word a, Word b, Word) { return a - b; }>},
      {"mul", "lo wide", integer<[](Type, Word a, Word b, Word) { return a * b; }>},
      {"mad", "lo wide", integer<[](Type, Word a, Word b, Word c) { return a * b + c; }>},
      {"div", "", integer<divide>},
      {"rem", "",
       integer<[](Type type, Word a, Word b, Word) { return a - divide(type, a, b, 0) * b; }>},
      {"neg", "", integer<[](Type, Word a, Word, Word) { return -a; }>},
      {"abs", "",
       integer<[](Type type, Word a, Word, Word) { return is_less(type, a, 0) ? -a : a; }>},
      {"min", "",
       integer<[](Type type, Word a, Word b, Word) { return is_less(type, a, b) ? a : b; }>},
      {"max", "",
       integer<[](Type type, Word a, Word b, Word) { return is_less(type, a, b) ? b : a; }>},
      {"and", "", integer<[](Type, Word a, Word b, Word) { return a & b; }>},
      {"or", "", integer<[](Type, Word a, Word b, Word) { return a | b; }>},
      {"xor", "", integer<[](Type, Word a, Word b, Word) { return a ^ b; }>},
      {"not", "", integer<[](Type, Word a, Word, Word) { return ~a; }>},
      {"shl", "", integer<shift_left>},
      {"shr", "", integer<shift_right>},
      {"bfe", "", extract_field},
      {"prmt", "", integer<permute>},
      {"setp", comparisons, compare},
  });
  return table;
}

/// An operation without `.rn` is not fused here, though ptxas may fuse it.
std::span<const Opcode> floating_opcodes() {
  static constexpr auto table = std::to_array<Opcode>({
      {"add", "rn", floating<[](auto a, auto b, auto) { return a + b; }>},
      {"sub", "rn", floating<[](auto a, auto b, auto) { return a - b; }>},
      {"mul", "rn", floating<[](auto a, auto b, auto) { return a * b; }>},
      {"div", "rn", floating<[](auto a, auto b, auto) { return a / b; }>},
      {"fma", "rn", floating<[](auto a, auto b, auto c) { return std::fma(a, b, c); }>},
      {"fma", "rm", floating<multiply_add_down>},
      {"sqrt", "rn", floating<[](auto a, auto, auto) { return std::sqrt(a); }>},
      {"ex2", "approx ftz", floating<[](auto a, auto, auto) { return std::exp2(a); }>},
      {"neg", "", floating<[](auto a, auto, auto) { return -a; }>},
      {"abs", "", floating<[](auto a, auto, auto) { return std::abs(a); }>},
      {"min", "", floating<[](auto a, auto b, auto) { return std::fmin(a, b); }>},
      {"max", "", floating<[](auto a, auto b, auto) { return std::fmax(a, b); }>},
      {"setp", comparisons, compare},
      {"set", comparisons, compare},
  });
  return table;
}

}  // namespace cuda_model::ptx
