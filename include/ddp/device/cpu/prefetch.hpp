#pragma once

#include <bit>
#include <cstdint>

#include "ddp/detail/annotations.hpp"

namespace ddp::detail {

/// For a loop that streams through memory. The processor's own prefetcher stops at the end of each
/// page, and a loop that computes much does not run far enough ahead to make up for that.
DDP_INLINE void prefetch_ahead(const void* address) {
  constexpr std::uintptr_t distance = 4096;
  __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(address) + distance));
}

}  // namespace ddp::detail
