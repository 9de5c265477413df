#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The error that a failed system call on a file throws.
class FileError : public Error {
 public:
  FileError(const std::string& message, int code) : Error{message}, code_{code} {}

  /// Returns the `errno` of the call.
  [[nodiscard]] int code() const { return code_; }

 private:
  int code_;
};

/// Throws "cannot <action> '<path>': <the reason in errno>".
[[noreturn]] inline void throw_file_error(std::string_view action, std::string_view path,
                                          int code = errno) {
  throw FileError{concat("cannot ", action, " ", Quoted{path}, ": ", describe_errno(code)), code};
}

/// An open regular file, whose path is in every error. Any thread may read or write it.
class File {
 public:
  static File for_reading(const std::string& path) { return {path, O_RDONLY}; }

  /// Creates the file if need be. It does not truncate, since other ranks may be writing to it.
  static File for_writing(const std::string& path, mode_t mode = 0666) {
    return {path, O_WRONLY | O_CREAT, mode};
  }

  /// Creates the file if need be. Every write goes to the end, whatever offset it names.
  static File for_appending(const std::string& path) {
    return {path, O_WRONLY | O_CREAT | O_APPEND};
  }

  /// Creates a file that is to replace `original`. If that exists, the new one gets its
  /// permissions and its group, and is never open to anyone else.
  static File in_place_of(const std::string& original, const std::string& path) {
    struct stat status{};
    if (::stat(original.c_str(), &status) != 0) return for_writing(path);
    File file = for_writing(path, S_IRUSR | S_IWUSR);
    mode_t mode = (status.st_mode & ACCESSPERMS) | S_IRUSR | S_IWUSR;
    if (::fchown(file.file_.number(), static_cast<uid_t>(-1), status.st_gid) != 0)
      mode &= ~mode_t{S_IRWXG};
    ::fchmod(file.file_.number(), mode);  // Some file systems have no permissions.
    return file;
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Returns the size that the file had when it was opened or last truncated.
  [[nodiscard]] std::int64_t size() const { return size_; }

  [[nodiscard]] const FileDescriptor& descriptor() const { return file_; }

  [[nodiscard]] struct stat status() const {
    struct stat now{};
    if (::fstat(file_.number(), &now) != 0) throw_file_error("examine", path_);
    return now;
  }

  /// Locks a range for as long as the file is open. Returns false only if another holds a lock on
  /// it, so a file system without locks grants every request.
  bool try_to_lock(std::int64_t offset, std::int64_t bytes) const {  // NOLINT(*-use-nodiscard)
    struct flock range{F_WRLCK, SEEK_SET, offset, bytes, 0};
    return ::fcntl(file_.number(), F_OFD_SETLK, &range) == 0 ||
           (errno != EAGAIN && errno != EACCES);
  }

  void read(std::int64_t offset, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = ::pread(file_.number(), bytes.data(), bytes.size(), offset);
      if (count == 0) throw_error("cannot read ", Quoted{path_}, ": it ends at byte ", offset);
      bytes = bytes.subspan(advance(count, "read", offset));
    }
  }

  [[nodiscard]] std::string read_text(std::int64_t offset, std::int64_t bytes) const {
    std::string text(static_cast<std::size_t>(bytes), '\0');
    read(offset, std::as_writable_bytes(std::span{text}));
    return text;
  }

  void write(std::int64_t offset, std::span<const std::byte> bytes) const {
    if (offset + std::ssize(bytes) > size_) require_room(offset + std::ssize(bytes));
    while (!bytes.empty()) {
      const ssize_t count = ::pwrite(file_.number(), bytes.data(), bytes.size(), offset);
      bytes = bytes.subspan(advance(count, "write", offset));
    }
  }

  void truncate(std::int64_t bytes) {
    require_room(bytes);
    if (::ftruncate(file_.number(), bytes) != 0) throw_file_error("write", path_);
    size_ = bytes;
  }

  /// Starts writeback, so that the disk works while more is written, and not only during `sync`.
  void start_flush(std::int64_t offset, std::int64_t bytes) const {
    ::sync_file_range(file_.number(), offset, bytes, SYNC_FILE_RANGE_WRITE);
  }

  /// Returns once all that was written would survive a power cut.
  void sync() const {
    if (::fsync(file_.number()) != 0) throw_file_error("write", path_);
  }

  /// Maps the file, which must not be empty, for random reads. The mapping outlives this object.
  [[nodiscard]] std::shared_ptr<const std::byte> map() const {
    const auto bytes = static_cast<std::size_t>(size_);
    void* start = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file_.number(), 0);
    if (start == MAP_FAILED) throw_file_error("map", path_);
    ::madvise(start, bytes, MADV_RANDOM);
    return {static_cast<std::byte*>(start),
            [bytes](std::byte* mapped) { ::munmap(mapped, bytes); }};
  }

 private:
  /// Without `O_NONBLOCK`, opening a pipe would wait for its other end.
  File(const std::string& path, int flags, mode_t mode = 0666) : path_{path} {
    const int number = ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode);
    if (number < 0) throw_file_error("open", path);
    file_ = {number, "open a file"};
    const struct stat found = status();
    if (S_ISDIR(found.st_mode)) throw_file_error("open", path, EISDIR);
    if (!S_ISREG(found.st_mode))
      throw_error("cannot open ", Quoted{path}, ": it is not a regular file");
    size_ = found.st_size;
  }

  void require_room(std::int64_t bytes) const {
    require_within_file_limit(static_cast<std::uint64_t>(bytes), Quoted{path_});
  }

  std::size_t advance(ssize_t count, std::string_view action, std::int64_t& offset) const {
    if (count < 0 && errno != EINTR) throw_file_error(action, path_);
    offset += std::max<ssize_t>(count, 0);
    return static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  }

  std::string path_;
  FileDescriptor file_;
  std::int64_t size_ = 0;
};

/// Returns `parse()`, and adds the file's path to the message of any `Error` that it throws.
template <std::invocable Parse>
auto reading(const std::string& path, const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    throw_error("cannot read ", Quoted{path}, ": ", error.what());
  }
}

}  // namespace ddp::detail
