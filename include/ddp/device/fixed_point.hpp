/// The fixed-point numbers in which `Reproducible` adds gradients, on every device.
#pragma once

#include <cstdint>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/numeric.hpp"

namespace ddp::detail {

using Fixed = std::int64_t;

/// A term lies in [-2^47, 2^47), so no sum of `max_terms` of them wraps around.
inline constexpr unsigned term_bits = 47;
inline constexpr std::int64_t max_terms = std::int64_t{1} << (63 - term_bits);

/// Adding this rounds a `double` in the range of terms to an integer, ties to even. The bits of the
/// sum then exceed `rounder_bits` by that integer. This avoids an instruction that converts to an
/// integer.
inline constexpr double rounder = 0x1.8p52;
inline constexpr std::uint64_t rounder_bits = 0x4338'0000'0000'0000;

/// Takes a sum's bits minus `rounder_bits`. Returns false if the number was out of range or a NaN.
DDP_ANY_DEVICE constexpr bool is_term(std::uint64_t difference) {
  return (difference + (std::uint64_t{1} << term_bits)) >> (term_bits + 1) == 0;
}

/// Records the elements that could not be encoded. A member is above 0 if its fault has occurred.
struct Faults {
  Fixed non_finite = 0;
  Fixed out_of_range = 0;
};

/// The totals that kernels accumulate in a step. Ranks sum its integers as they do gradients.
struct ExactSum {
  static constexpr int digits = 6;
  static constexpr unsigned digit_bits = 32;
  static constexpr std::uint64_t digit_mask = 0xffff'ffff;

  /// This is the gradient's exact sum of squares, lowest digit first, with carries still pending.
  std::uint64_t squares[digits] = {};  // NOLINT(*-avoid-c-arrays): `std::array` is for the host.
  Faults faults;
  /// This is 1 plus the place of the last element that this rank found out of range, or else 0.
  std::uint64_t overflow_place = 0;

  /// `close` keeps these from the step that it ends.
  Faults last_faults;
  std::uint64_t last_overflow_place = 0;

  /// Returns the sum of the squares, which is infinite after a fault, and starts the next step.
  DDP_ANY_DEVICE double close() {
    for (int i = 1; i < digits; ++i) squares[i] += squares[i - 1] >> digit_bits;
    double total = 0;
    for (int i = digits; i-- > 0;) {
      total = opaque(total * 0x1p32 + static_cast<double>(squares[i] & digit_mask));
      squares[i] = 0;
    }
    last_faults = faults;
    last_overflow_place = overflow_place;
    faults = {};
    overflow_place = 0;
    return last_faults.non_finite + last_faults.out_of_range > 0 ? infinity() : total;
  }
};

/// Says how one call of a kernel turns gradients into terms.
struct Encoding {
  /// The gradients are multiplied by this power of two.
  double factor = 1;
  ExactSum* exact_sum = nullptr;
  /// This is the index, or place, by which `ExactSum` reports the first element. The place of a
  /// later element grows with its offset.
  std::int64_t first_place = 0;
  /// Whether the kernel also zeroes the gradients that it has read.
  bool clears_sources = false;
};

}  // namespace ddp::detail
