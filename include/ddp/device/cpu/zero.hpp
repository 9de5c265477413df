#pragma once

#include <cstddef>
#include <span>

#include "ddp/device/cpu/streaming.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

inline void zero_targets(const Segments& segments, std::size_t element_bytes) {
  // More than this does not stay in a core's share of the cache until the backward pass.
  constexpr std::size_t cached_bytes = std::size_t{32} << 20U;
  const bool streams =
      static_cast<std::size_t>(segments.stop - segments.start) * element_bytes > cached_bytes;
  for (const Segment& segment : segments) {
    const std::span bytes{static_cast<std::byte*>(segment.target),
                          static_cast<std::size_t>(segment.size) * element_bytes};
    streams ? zero_by_streaming(bytes) : zero_in_cache(bytes);
  }
  if (streams) finish_streaming();
}

}  // namespace ddp::detail
