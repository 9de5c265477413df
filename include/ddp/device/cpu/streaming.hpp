/// Non-temporal stores. Unlike ordinary ones, they do not first read their cache line from memory,
/// but they leave nothing in the cache. Call `finish_streaming` after the last.
#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

inline void zero_in_cache(std::span<std::byte> bytes) {
  std::memset(bytes.data(), 0, bytes.size());
}

inline constexpr std::size_t cache_line = 64;

/// More than this does not stay in a core's share of the cache until the program reads it.
inline constexpr std::size_t cached_bytes = std::size_t{32} << 20U;

inline void zero_by_streaming(std::span<std::byte> bytes) {
#if defined(__x86_64__)
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(bytes.data()) % cache_line;
  if (bytes.size() > head) {
    zero_in_cache(bytes.first(head));
    for (bytes = bytes.subspan(head); bytes.size() >= cache_line;
         bytes = bytes.subspan(cache_line)) {
      DDP_UNROLL
      for (std::size_t at = 0; at < cache_line; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(&bytes[at]), _mm_setzero_si128());
      }
    }
  }
#endif
  zero_in_cache(bytes);
}

inline void copy_by_streaming(std::span<const std::byte> from, std::byte* to) {
#if defined(__x86_64__)
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
  if (from.size() > head) {
    copy_bytes(from.first(head), to);
    to += head;
    for (from = from.subspan(head); from.size() >= cache_line;
         from = from.subspan(cache_line), to += cache_line) {
      DDP_UNROLL
      for (std::size_t at = 0; at < cache_line; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[at])));
      }
    }
  }
#endif
  copy_bytes(from, to);
}

inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

inline void zero_targets(const Segments& segments, std::size_t element_bytes) {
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
