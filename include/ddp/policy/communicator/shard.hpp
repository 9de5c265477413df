#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "ddp/detail/numeric.hpp"

namespace ddp {

/// The part of `data` that belongs to `rank` in a reduce-scatter or an all-gather. Shards hold
/// ceil(size / ranks) elements each until the data runs out, so the last may be short or empty.
template <class T, std::size_t Extent>
constexpr std::span<T> shard_of(std::span<T, Extent> data, int rank, int ranks) {
  const std::size_t full = detail::divide_up(data.size(), static_cast<std::size_t>(ranks));
  const std::size_t first = std::min(full * static_cast<std::size_t>(rank), data.size());
  return std::span<T>{data}.subspan(first, std::min(full, data.size() - first));
}

}  // namespace ddp
