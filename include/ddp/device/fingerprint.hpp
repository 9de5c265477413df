#pragma once

#include <cstdint>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

/// Selects the blocks of elements that a kernel reads: one in `period`, starting at block `phase`.
struct Sampling {
  static constexpr std::int64_t block = 256;

  std::int64_t period = 1;
  std::int64_t phase = 0;

  /// Returns the number of the first selected block from block `first` on.
  [[nodiscard]] DDP_ANY_DEVICE std::int64_t next_block(std::int64_t first) const {
    return first + (phase + period - first % period) % period;
  }
};

/// A fingerprint is a sum of 64-bit terms, one for each element, which changes if an element does.
/// The order of the terms does not matter, so all devices agree. The fingerprint of zeros is 0.
struct FingerprintJob {
  /// The sources are read as unsigned integers.
  Segments segments;
  /// This is the first element's index, or place, and is a multiple of `granule`. The place of a
  /// later element grows with its offset.
  std::int64_t first_place = 0;
  Sampling sampling{};
  /// The kernel adds `factor` times the fingerprint to this.
  std::uint64_t* sum = nullptr;
  std::int64_t factor = 1;
  /// An element with all the bits of `exponent` set is not finite. The kernel keeps the maximum of
  /// `~place` over such elements here, which identifies the first one.
  std::uint64_t* non_finite = nullptr;
  std::uint64_t exponent = 0;
};

/// Returns the odd number by which the element at `place` is multiplied.
DDP_ANY_DEVICE constexpr std::uint64_t fingerprint_weight(std::int64_t place) {
  return (2 * static_cast<std::uint64_t>(place) + 1) * 0x9e37'79b9'7f4a'7c15;
}

/// Returns one element's term. Negative zero counts as zero.
template <class Word>
DDP_ANY_DEVICE inline std::uint64_t fingerprint_term(Word bits, std::int64_t place) {
  const std::uint64_t number = static_cast<Word>(bits << 1U) == 0 ? 0U : bits;
  const std::uint64_t product = number * fingerprint_weight(place);
  return product ^ (product >> 32U);
}

}  // namespace ddp::detail
