#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// Memory that processes share. It has no name in any file system, so `/dev/shm` does not limit
/// it, and it is gone with its last user however that one ends.
class MemoryFile {
 public:
  static MemoryFile create(std::size_t bytes) {
    require_within_file_limit(bytes, "shared memory");
    FileDescriptor file{::memfd_create("ddp", MFD_CLOEXEC), "create shared memory"};
    if (::ftruncate(file.number(), static_cast<off_t>(bytes)) != 0) {
      throw_system_error("size shared memory");
    }
    return MemoryFile{std::move(file)};
  }

  /// Opens another process's file by its `path()`.
  static MemoryFile open(const std::string& path) {
    const std::string action = concat("open the shared memory at ", path);
    return MemoryFile{FileDescriptor{::open(path.c_str(), O_RDWR | O_CLOEXEC), action}};
  }

  /// Where the same user's other processes find this file for as long as this object lives.
  [[nodiscard]] std::string path() const {
    std::array<char, 32> process{};  // /proc may number processes differently from getpid().
    if (::readlink("/proc/self", process.data(), process.size() - 1) < 0) {
      throw_system_error("read /proc/self, which shared memory needs");
    }
    return concat("/proc/", process.data(), "/fd/", file_.number());
  }

  /// Takes the pages now, so that a shortage is an error here and not a SIGBUS later.
  void reserve(std::size_t offset, std::size_t bytes) const {
    while (::fallocate(file_.number(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) !=
           0) {
      if (errno != EINTR) throw_system_error("reserve shared memory");
    }
  }

  /// Maps the whole file. A process maps each file once: ranks that are threads then use the same
  /// addresses, which is what lets ThreadSanitizer see their accesses as related.
  [[nodiscard]] std::shared_ptr<std::byte> map() const {
    struct stat status{};
    if (::fstat(file_.number(), &status) != 0) throw_system_error("examine shared memory");

    static std::mutex mutex;
    static std::map<ino_t, std::weak_ptr<std::byte>> mappings;
    const std::lock_guard lock{mutex};
    std::erase_if(mappings, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<std::byte> mapping = mappings[status.st_ino].lock();
    if (!mapping) {
      mapping = map_memory(static_cast<std::size_t>(status.st_size), MAP_SHARED, file_);
      mappings[status.st_ino] = mapping;
    }
    return mapping;
  }

 private:
  explicit MemoryFile(FileDescriptor file) : file_{std::move(file)} {}

  FileDescriptor file_;
};

}  // namespace ddp::detail
