#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/device/arena_view.hpp"

namespace ddp::detail {

inline void zero_in_cache(std::span<std::byte> bytes) {
  std::fill(bytes.begin(), bytes.end(), std::byte{});
}

/// An ordinary store first reads its cache line from memory. These do not, which halves the
/// traffic, but they leave nothing in the cache. Call `finish_streaming` after the last.
inline void zero_by_streaming(std::span<std::byte> bytes) {
#if defined(__x86_64__)
  constexpr std::size_t line = 64;
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(bytes.data()) % line;
  if (bytes.size() > head) {
    zero_in_cache(bytes.first(head));
    for (bytes = bytes.subspan(head); bytes.size() >= line; bytes = bytes.subspan(line)) {
#pragma GCC unroll 4
      for (std::size_t at = 0; at < line; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(&bytes[at]), _mm_setzero_si128());
      }
    }
  }
#endif
  zero_in_cache(bytes);
}

inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

/// Clears each gradient where the closure will add to it.
template <class T>
void zero_gradients(const ArenaView<T>& arena) {
  // More than this does not stay in a core's share of the cache until the backward pass.
  constexpr std::size_t cached_bytes = std::size_t{32} << 20U;
  const Segment<T>& last = arena.segments.back();
  const bool streams = static_cast<std::size_t>(last.offset + last.size) * sizeof(T) > cached_bytes;
  const auto zero = [&](T* start, std::int64_t size) {
    const auto bytes = std::as_writable_bytes(std::span{start, static_cast<std::size_t>(size)});
    streams ? zero_by_streaming(bytes) : zero_in_cache(bytes);
  };
  for (const Segment<T>& segment : arena.segments) {
    if (segment.model_grad != nullptr) {
      zero(segment.model_grad, segment.size);
    } else {
      zero(arena.gradients + segment.offset, segment.padded_size());
    }
  }
  if (streams) finish_streaming();
}

}  // namespace ddp::detail
