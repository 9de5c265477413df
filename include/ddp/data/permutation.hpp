#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace ddp::detail {

/// A bijection of 64-bit words in which each input bit affects every output bit (the finaliser of
/// Steele, Lea and Flood's SplitMix64).
constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x += 0x9e37'79b9'7f4a'7c15;
  x = (x ^ (x >> 30U)) * 0xbf58'476d'1ce4'e5b9;
  x = (x ^ (x >> 27U)) * 0x94d0'49bb'1331'11eb;
  return x ^ (x >> 31U);
}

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
