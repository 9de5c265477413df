#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "ddp/detail/posix/close_on_fork.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The reason for an `errno`, with the name of the limit if the user can raise one.
inline std::string describe_errno(int code) {
  return concat(std::generic_category().message(code), code == EMFILE ? "; raise ulimit -n" : "");
}

/// Throws "cannot <action>: <the reason in errno>".
[[noreturn]] inline void throw_system_error(std::string_view action, int code = errno) {
  throw_error("cannot ", action, ": ", describe_errno(code));
}

/// Throws if a file of this size is past the limit, at which Linux would send a fatal signal.
inline void require_within_file_limit(std::uint64_t bytes, std::string_view what) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return;
  throw_error(what, " needs ", bytes, " bytes, but a file may have only ", limit.rlim_cur,
              "; raise ulimit -f");
}

/// Owns a file descriptor, or none.
class FileDescriptor {
 public:
  FileDescriptor() = default;

  /// Takes the result of a system call, and throws "cannot <action>" if the call failed.
  FileDescriptor(int result, std::string_view action) : number_{result} {
    if (result < 0) throw_system_error(action);
    // If a standard stream is closed, the program's output must not go into this file.
    if (result <= STDERR_FILENO) {
      number_ = ::fcntl(result, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
      const int code = errno;
      ::close(result);
      if (number_ < 0) throw_system_error(action, code);
    }
    struct stat status{};
    if (::fstat(number_, &status) == 0 && S_ISSOCK(status.st_mode)) CloseOnFork::add(number_);
  }

  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  FileDescriptor(FileDescriptor&& other) noexcept : number_{std::exchange(other.number_, -1)} {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (!is_open()) return;
    CloseOnFork::remove(number_);
    ::close(number_);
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
