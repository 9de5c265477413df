#pragma once

#include <array>
#include <concepts>
#include <cstdint>

#include "ddp/count.hpp"
#include "ddp/data/permutation.hpp"

namespace ddp {

/// A seed that depends on all of `parts` and on their order, and is the same on every platform:
/// `derive_seed(run_seed, trainer.steps(), sample)`. Randomness drawn from such seeds has no state
/// to save, and does not depend on which rank has the sample.
template <std::convertible_to<Count>... Parts>
[[nodiscard]] constexpr std::uint64_t derive_seed(Parts... parts) {
  std::uint64_t seed = detail::mix_bits(sizeof...(parts));
  for (const std::int64_t part : std::array<Count, sizeof...(parts)>{parts...})
    seed = detail::mix_bits(seed ^ static_cast<std::uint64_t>(part));
  return seed;
}

}  // namespace ddp
