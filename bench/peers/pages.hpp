#pragma once

#include <linux/mman.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>

namespace bench {

/// Allocates zeros in huge pages if the kernel provides them, as ddp does for its arenas. The
/// memory is never freed. `sharing` is `MAP_PRIVATE` or `MAP_SHARED`.
template <class T>
std::span<T> huge_array(std::size_t size, int sharing) {
  constexpr std::size_t page = std::size_t{2} << 20U;
  const std::size_t bytes = (size * sizeof(T) + page - 1) / page * page;
  const auto map = [](void* at, std::size_t length, int flags) {
    void* start = ::mmap(at, length, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::runtime_error{"out of memory"};
    return static_cast<std::byte*>(start);
  };
  std::byte* room = map(nullptr, bytes + page, MAP_PRIVATE);
  void* start =
      map(room + -reinterpret_cast<std::uintptr_t>(room) % page, bytes, sharing | MAP_FIXED);
  ::madvise(start, bytes, MADV_HUGEPAGE);
  std::memset(start, 0, bytes);
  ::madvise(start, bytes, MADV_COLLAPSE);
  return {static_cast<T*>(start), size};
}

}  // namespace bench
