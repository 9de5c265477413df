#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/bytes.hpp"

namespace ddp {

/// Shares ownership of a block of memory, on the host or on a device.
class Memory {
 public:
  /// Every block that a device or a communicator allocates starts at a multiple of this.
  static constexpr std::size_t alignment = 64;

  Memory() = default;
  /// Adopts `bytes` bytes at `start`, whose deleter frees them.
  Memory(std::shared_ptr<std::byte> start, std::size_t bytes)
      : start_{std::move(start)}, bytes_{bytes} {}

  Memory(const Memory&) = default;
  Memory& operator=(const Memory&) = default;
  /// Takes the block of `other`, which becomes empty.
  Memory(Memory&& other) noexcept
      : start_{std::move(other.start_)}, bytes_{std::exchange(other.bytes_, 0)} {}
  /// Takes the block of `other`, which becomes empty.
  Memory& operator=(Memory&& other) noexcept {
    start_ = std::move(other.start_);
    bytes_ = std::exchange(other.bytes_, 0);
    return *this;
  }
  ~Memory() = default;

  /// Returns the block as elements of type `T`.
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {reinterpret_cast<T*>(start_.get()), bytes_ / sizeof(T)};
  }

  /// Returns `part`, which must lie within this block, as a block that keeps the whole alive.
  template <class T>
  [[nodiscard]] Memory share(std::span<T> part) const {
    return {{start_, std::as_writable_bytes(part).data()}, part.size_bytes()};
  }

 private:
  friend const std::shared_ptr<std::byte>& owner_of(const Memory& memory) { return memory.start_; }

  std::shared_ptr<std::byte> start_;
  std::size_t bytes_ = 0;
};

namespace detail {

/// Returns zeroed memory in pages of its own, which `GuardPages` can protect once it is freed.
/// The pages are not resident until written, so a model too large for one rank can be built.
DDP_DECL Memory allocate_on_host(std::size_t bytes);

/// Copies into zeroed memory. It skips pages that are zero, so that they do not become resident.
DDP_DECL void copy_onto_zeros(std::span<const std::byte> from, void* to);

/// Allocates and copies on the host, by default, or on one GPU. It is for setup, not for a step,
/// since each call waits for all of the device's earlier work and then blocks until it is done.
class MemorySpace {
 public:
  static constexpr int host = -1;
  using Allocate = Memory (*)(std::size_t bytes, int gpu);
  using Copy = void (*)(std::span<const std::byte> from, void* to, int gpu);

  MemorySpace() = default;
  MemorySpace(int gpu, Allocate allocate_on_gpu, Copy copy_with_gpu)
      : gpu_{gpu}, allocate_{allocate_on_gpu}, copy_{copy_with_gpu} {}

  /// Returns the GPU's number, or `host`.
  [[nodiscard]] int gpu() const { return gpu_; }

  /// Returns zeroed memory.
  [[nodiscard]] Memory allocate(std::size_t bytes) const {
    return gpu_ == host || bytes == 0 ? allocate_on_host(bytes) : allocate_(bytes, gpu_);
  }

  /// Copies `from`, which is in the space `source`, to `to`, which is in this space.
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

/// Allocates on a GPU through a framework's caching allocator. Returns null if there is no room.
using FrameworkAllocator = std::shared_ptr<std::byte> (*)(std::size_t bytes, int gpu);

/// A framework's adapter sets this. A framework keeps the blocks that it has freed, and gives them
/// up only for an allocation of its own, so the library asks it when CUDA has no memory left.
inline std::atomic<FrameworkAllocator>& framework_allocator() {
  static std::atomic<FrameworkAllocator> allocator = nullptr;
  return allocator;
}

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/device/impl/memory.ipp"
#endif
