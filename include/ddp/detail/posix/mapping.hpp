#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <memory>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline std::size_t page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

inline std::size_t physical_memory_bytes() {
  return static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES)) * page_bytes();
}

/// Maps `bytes` (at least 1) for reading and writing, until the last owner is gone.
inline std::shared_ptr<std::byte> map_memory(std::size_t bytes, int flags,
                                             const FileDescriptor& file = {}) {
  void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file.number(), 0);
  if (start == MAP_FAILED) {
    const int code = errno;
    throw_system_error(concat("map ", bytes, " bytes of memory"), code);
  }
  return {static_cast<std::byte*>(start), [bytes](std::byte* mapped) { ::munmap(mapped, bytes); }};
}

}  // namespace ddp::detail
