#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "ddp/detail/posix/mapping.hpp"
#include "ddp/device/memory.hpp"

namespace ddp::detail {

DDP_DECL Memory allocate_on_host(std::size_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
  constexpr std::size_t mapped_bytes = std::size_t{64} << 10U;  // The sanitizer checks the heap.
#else
  constexpr std::size_t mapped_bytes = 1;
#endif
  if (bytes == 0) return {};
  if (bytes >= mapped_bytes) {
    std::shared_ptr<std::byte> start = map_memory(bytes, MAP_PRIVATE | MAP_ANONYMOUS);
    if (bytes >= huge_page_bytes) ::madvise(start.get(), bytes, MADV_HUGEPAGE);
    return {std::move(start), bytes};
  }
  static constexpr std::align_val_t alignment{Memory::alignment};
  auto* start = static_cast<std::byte*>(::operator new(bytes, alignment));
  std::memset(start, 0, bytes);
  return {{start, [](std::byte* block) { ::operator delete(block, alignment); }}, bytes};
}

DDP_DECL void copy_onto_zeros(std::span<const std::byte> from, void* to) {
  static constexpr std::array<std::byte, 4096> zeros{};
  for (std::size_t done = 0; done < from.size(); done += zeros.size()) {
    const std::size_t bytes = std::min(zeros.size(), from.size() - done);
    if (std::memcmp(&from[done], zeros.data(), bytes) == 0) continue;
    std::memcpy(static_cast<std::byte*>(to) + done, &from[done], bytes);
  }
}

}  // namespace ddp::detail
