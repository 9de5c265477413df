#pragma once

#include <bit>
#include <cstdint>

#include "ddp/detail/annotations.hpp"

namespace ddp::detail {

inline constexpr std::uintptr_t prefetch_distance = 2048;

/// For a loop that streams through memory. The processor's own prefetcher stops at the end of each
/// page, and a loop that computes much does not run far enough ahead to make up for that.
DDP_INLINE void prefetch_ahead(const void* address) {
  __builtin_prefetch(
      std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(address) + prefetch_distance));
}

}  // namespace ddp::detail
