#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline std::size_t page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

inline std::size_t physical_memory_bytes() {
  return static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES)) * page_bytes();
}

/// In pages of this size, a loop over a large array needs far fewer translations of addresses.
inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;

/// The deleter of a mapping.
struct Unmap {
  std::size_t length = 0;
  /// If this is set and returns true, it has taken the pages over.
  std::function<bool(std::span<std::byte> pages)> take_over{};

  void operator()(std::byte* start) const {
    if (!take_over || !take_over({start, length})) ::munmap(start, length);
  }
};

/// Maps `bytes` (at least 1) for reading and writing, until the last owner is gone. If there is
/// room for a huge page, it starts where one can.
inline std::shared_ptr<std::byte> map_memory(std::size_t bytes, int flags,
                                             const FileDescriptor& file = {}) {
  const std::size_t slack = bytes >= huge_page_bytes ? huge_page_bytes : 0;
  const auto checked = [&](void* start) {
    if (const int code = errno; start == MAP_FAILED)
      throw_system_error(concat("map ", bytes, " bytes of memory"), code);
    return static_cast<std::byte*>(start);
  };
  const std::size_t length = round_up(bytes, page_bytes());
  std::byte* const room =
      checked(::mmap(nullptr, length + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::size_t head = 0;
  if (slack > 0) {  // It is given back, since Linux limits the number of a process's mappings.
    head = -reinterpret_cast<std::uintptr_t>(room) % huge_page_bytes;
    if (head > 0) ::munmap(room, head);
    ::munmap(room + head + length, slack - head);
  }
  std::shared_ptr<std::byte> memory{room + head, Unmap{length}};
  checked(
      ::mmap(memory.get(), length, PROT_READ | PROT_WRITE, flags | MAP_FIXED, file.number(), 0));
  return memory;
}

/// Turns pages that exist into huge ones, if Linux can: from 6.1 on it does so on request even for
/// shared memory, for which most systems have turned huge pages off.
inline void ask_for_huge_pages(std::byte* start, std::size_t bytes) {
  constexpr int collapse = 25;  // MADV_COLLAPSE, which older C libraries do not name.
  if (bytes >= huge_page_bytes) ::madvise(start, bytes, collapse);
}

}  // namespace ddp::detail
