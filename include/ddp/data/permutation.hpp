#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "ddp/data/seed.hpp"

namespace ddp::detail {

/// A pseudo-random order of [0, size) that is computed, not stored, and is the same on every
/// platform. A Feistel network permutes the next power of four, and a result that is out of range
/// goes through it again.
class Permutation {
 public:
  constexpr Permutation(std::uint64_t size, std::uint64_t key)
      : size_{size},
        half_bits_{std::max(min_half_bits, (static_cast<unsigned>(std::bit_width(size)) + 1) / 2)} {
    for (std::uint64_t& round_key : round_keys_) round_key = key = mix_bits(key);
  }

  /// Requires `index < size`.
  constexpr std::uint64_t operator()(std::uint64_t index) const {
    index = scramble(index);
    while (index >= size_) index = scramble(index);
    return index;
  }

 private:
  /// A network on narrower halves reaches too few of the possible orders, and those unevenly.
  static constexpr unsigned min_half_bits = 3;

  [[nodiscard]] constexpr std::uint64_t scramble(std::uint64_t x) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    for (const std::uint64_t key : round_keys_) {
      const std::uint64_t low = x & mask;
      x = low << half_bits_ | ((x >> half_bits_ ^ mix_bits(low ^ key)) & mask);
    }
    return x;
  }

  std::uint64_t size_;
  unsigned half_bits_;
  std::array<std::uint64_t, 8> round_keys_{};
};

}  // namespace ddp::detail
