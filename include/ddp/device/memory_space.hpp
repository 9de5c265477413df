#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/device/memory.hpp"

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
