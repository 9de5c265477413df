#pragma once

#include <array>
#include <concepts>
#include <cstdint>

#include "ddp/count.hpp"

namespace ddp {
namespace detail {

/// A bijection of 64-bit words in which each input bit affects every output bit (the finaliser of
/// Steele, Lea and Flood's SplitMix64).
constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x += 0x9e37'79b9'7f4a'7c15;
  x = (x ^ (x >> 30U)) * 0xbf58'476d'1ce4'e5b9;
  x = (x ^ (x >> 27U)) * 0x94d0'49bb'1331'11eb;
  return x ^ (x >> 31U);
}

}  // namespace detail

/// Returns a seed that depends on all of `parts` and on their order, and is the same on every
/// platform: `derive_seed(run_seed, trainer.steps(), sample)`. Randomness drawn from such seeds has
/// no state to save, and does not depend on which rank has the sample.
template <std::convertible_to<Count>... Parts>
[[nodiscard]] constexpr std::uint64_t derive_seed(Parts... parts) {
  std::uint64_t seed = detail::mix_bits(sizeof...(parts));
  for (const std::int64_t part : std::array<Count, sizeof...(parts)>{parts...})
    seed = detail::mix_bits(seed ^ static_cast<std::uint64_t>(part));
  return seed;
}

}  // namespace ddp
