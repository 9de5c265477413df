#pragma once

#include <algorithm>
#include <cstddef>
#include <ranges>
#include <span>

#include "ddp/count.hpp"
#include "ddp/detail/numeric.hpp"

namespace ddp {

/// Returns the part of `data` that belongs to `rank` in a reduce-scatter or an all-gather. Shards
/// hold ceil(size / ranks) elements until the data runs out, so the last may be short or empty.
// NOLINTBEGIN(*-missing-std-forward)
template <std::ranges::contiguous_range Array>
  requires std::ranges::borrowed_range<Array>
[[nodiscard]] constexpr auto shard_of(Array&& data, Count rank, Count ranks) {
  const std::span all{std::ranges::data(data), std::ranges::size(data)};
  const std::size_t full = detail::divide_up(all.size(), static_cast<std::size_t>(ranks));
  const std::size_t first = std::min(full * static_cast<std::size_t>(rank), all.size());
  return all.subspan(first, std::min(full, all.size() - first));
}
// NOLINTEND(*-missing-std-forward)

}  // namespace ddp
