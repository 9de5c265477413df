#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ddp/device/memory.hpp"

namespace ddp::detail {

/// Reuses memory for whole buckets. It holds no more blocks of similar size than were ever in use
/// at once, and allocates none after the first steps.
class BufferPool {
 public:
  explicit BufferPool(const MemorySpace& space) : space_{space} {}

  /// Returns the smallest free block that is large enough, or a new one. Its contents are
  /// undefined. A far larger block stays free, or a bucket such as an embedding's would need a
  /// second.
  Memory take(std::size_t bytes) {
    if (bytes == 0) return {};
    constexpr std::size_t slack = std::size_t{32} << 20U;
    const auto fitting = first_with(bytes);
    if (fitting != free_.end() && size_of(*fitting) <= 2 * bytes + slack) {
      Memory block = std::move(*fitting);
      free_.erase(fitting);
      return block;
    }
    if (fitting != free_.begin() && 2 * size_of(fitting[-1]) + slack >= bytes) drop(fitting - 1);
    Memory block = space_.allocate(bytes);
    bytes_ += bytes;
    return block;
  }

  void give_back(Memory&& block) {
    if (const std::size_t bytes = size_of(block); bytes > 0)
      free_.insert(first_with(bytes), std::move(block));
  }

  /// Frees a block that `take` has returned.
  void discard(Memory block) { bytes_ -= size_of(block); }  // NOLINT(*-unnecessary-value-param)

  /// Frees the blocks that are not in use.
  void trim() {
    while (!free_.empty()) drop(free_.end() - 1);
  }

  [[nodiscard]] std::int64_t bytes() const { return static_cast<std::int64_t>(bytes_); }

 private:
  static std::size_t size_of(const Memory& block) { return block.as<std::byte>().size(); }

  std::vector<Memory>::iterator first_with(std::size_t bytes) {
    return std::partition_point(free_.begin(), free_.end(),
                                [&](const Memory& block) { return size_of(block) < bytes; });
  }

  void drop(std::vector<Memory>::iterator block) {
    bytes_ -= size_of(*block);
    free_.erase(block);
  }

  MemorySpace space_;
  std::vector<Memory> free_;  // Sorted by size.
  std::size_t bytes_ = 0;
};

}  // namespace ddp::detail
