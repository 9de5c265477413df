#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

namespace ddp::detail {

/// Allocates on a GPU through a framework's caching allocator. Returns null if there is no room.
using FrameworkAllocator = std::shared_ptr<std::byte> (*)(std::size_t bytes, int gpu);

/// A framework's adapter sets this. A framework keeps the blocks that it has freed, and gives them
/// up only for an allocation of its own, so the library asks it when CUDA has no memory left.
inline std::atomic<FrameworkAllocator>& framework_allocator() {
  static std::atomic<FrameworkAllocator> allocator = nullptr;
  return allocator;
}

}  // namespace ddp::detail
