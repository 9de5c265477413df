#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/mapping.hpp"

namespace ddp {

class Memory;

namespace detail {
inline const std::shared_ptr<std::byte>& owner_of(const Memory& memory);
}  // namespace detail

/// Shared ownership of a block of memory, on the host or on a device.
class Memory {
 public:
  /// Every block that a device or a communicator allocates starts at a multiple of this.
  static constexpr std::size_t alignment = 64;

  Memory() = default;
  Memory(std::shared_ptr<std::byte> start, std::size_t bytes)
      : start_{std::move(start)}, bytes_{bytes} {}

  Memory(const Memory&) = default;
  Memory& operator=(const Memory&) = default;
  Memory(Memory&& other) noexcept
      : start_{std::move(other.start_)}, bytes_{std::exchange(other.bytes_, 0)} {}
  Memory& operator=(Memory&& other) noexcept {
    start_ = std::move(other.start_);
    bytes_ = std::exchange(other.bytes_, 0);
    return *this;
  }
  ~Memory() = default;

  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {reinterpret_cast<T*>(start_.get()), bytes_ / sizeof(T)};
  }

  /// `part`, which lies within this block, as a block that keeps the whole alive.
  template <class T>
  [[nodiscard]] Memory share(std::span<T> part) const {
    return {{start_, std::as_writable_bytes(part).data()}, part.size_bytes()};
  }

 private:
  friend const std::shared_ptr<std::byte>& detail::owner_of(const Memory& memory);

  std::shared_ptr<std::byte> start_;
  std::size_t bytes_ = 0;
};

namespace detail {

inline const std::shared_ptr<std::byte>& owner_of(const Memory& memory) { return memory.start_; }

/// Zeroed memory of this process, in pages of its own, so that `GuardPages` can follow it. It takes
/// up none until it is written, so a model that is too large for one rank can be built.
inline Memory allocate_on_host(std::size_t bytes) {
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

/// Leaves out the pages that are zero, so that a copy of unwritten memory takes up none either.
inline void copy_onto_zeros(std::span<const std::byte> from, void* to) {
  static constexpr std::array<std::byte, 4096> zeros{};
  for (std::size_t done = 0; done < from.size(); done += zeros.size()) {
    const std::size_t bytes = std::min(zeros.size(), from.size() - done);
    if (std::memcmp(&from[done], zeros.data(), bytes) == 0) continue;
    std::memcpy(static_cast<std::byte*>(to) + done, &from[done], bytes);
  }
}

}  // namespace detail
}  // namespace ddp

namespace ddp::detail {

/// Where memory is: on the host, by default, or on one GPU. It is for setting up, not for a step:
/// each call comes after all that the device was given, and returns when it is done.
class MemorySpace {
 public:
  static constexpr int host = -1;
  using Allocate = Memory (*)(std::size_t bytes, int gpu);
  using Copy = void (*)(std::span<const std::byte> from, void* to, int gpu);

  MemorySpace() = default;
  MemorySpace(int gpu, Allocate allocate_on_gpu, Copy copy_with_gpu)
      : gpu_{gpu}, allocate_{allocate_on_gpu}, copy_{copy_with_gpu} {}

  /// The GPU's number, or `host`.
  [[nodiscard]] int gpu() const { return gpu_; }

  /// Zeroed memory.
  [[nodiscard]] Memory allocate(std::size_t bytes) const {
    return gpu_ == host || bytes == 0 ? allocate_on_host(bytes) : allocate_(bytes, gpu_);
  }

  /// Copies to `to`, which is in this space, from `source`'s.
  void copy(std::span<const std::byte> from, void* to, const MemorySpace& source) const {
    const MemorySpace& copier = source.gpu_ == host ? *this : source;
    if (copier.gpu_ == host || from.empty()) return copy_bytes(from, to);
    copier.copy_(from, to, copier.gpu_);
  }

 private:
  int gpu_ = host;
  Allocate allocate_ = nullptr;
  Copy copy_ = nullptr;
};

}  // namespace ddp::detail
