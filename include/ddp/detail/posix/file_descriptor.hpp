#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "ddp/error.hpp"

namespace ddp::detail {

/// Throws "cannot <action>: <the reason in errno>".
[[noreturn]] inline void throw_system_error(std::string_view action, int code = errno) {
  throw_error("cannot ", action, ": ", std::generic_category().message(code));
}

/// Owns a file descriptor, or none.
class FileDescriptor {
 public:
  FileDescriptor() = default;

  /// Takes the result of a system call, and throws "cannot <action>" if the call failed.
  FileDescriptor(int result, std::string_view action) : number_{result} {
    if (result < 0) throw_system_error(action);
  }

  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  FileDescriptor(FileDescriptor&& other) noexcept : number_{std::exchange(other.number_, -1)} {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (is_open()) ::close(number_);
  }

  /// Negative if there is none, which `poll` passes over.
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }

  [[nodiscard]] FileDescriptor duplicate() const {
    return {::fcntl(number_, F_DUPFD_CLOEXEC, 0), "duplicate a file descriptor"};
  }

 private:
  int number_ = -1;
};

}  // namespace ddp::detail
