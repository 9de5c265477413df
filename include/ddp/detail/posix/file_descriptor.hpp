#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "ddp/error.hpp"

namespace ddp::detail {

/// Tracks the descriptors that a process forked by the program must not keep. A helper process that
/// held a rank's sockets or locks would hide the rank's death from its peers.
class CloseOnFork {
 public:
  static void add(int descriptor) {
    const std::lock_guard lock{table().mutex};
    table().descriptors.insert(descriptor);
  }

  static void remove(int descriptor) {
    const std::lock_guard lock{table().mutex};
    table().descriptors.erase(descriptor);
  }

  /// Forks a process that keeps all the descriptors, as a rank must.
  static pid_t fork_and_keep() {
    is_keeping = true;
    const pid_t result = ::fork();
    is_keeping = false;
    return result;
  }

 private:
  struct Table {
    std::mutex mutex;
    std::set<int> descriptors;
  };

  /// The table is never destroyed, since a static object may close a descriptor at exit.
  static Table& table() {
    static Table* const only = [] {  // NOLINT(*-non-const-global-variables)
      ::pthread_atfork([] { table().mutex.lock(); }, [] { table().mutex.unlock(); }, in_child);
      return new Table;  // NOLINT(cppcoreguidelines-owning-memory)
    }();
    return *only;
  }

  /// Points the descriptors at /dev/null. Their owners in the child may still close the numbers.
  static void in_child() {
    if (!is_keeping) {
      const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
      for (const int descriptor : table().descriptors) ::dup3(null, descriptor, O_CLOEXEC);
      ::close(null);
    }
    table().mutex.unlock();
  }

  static inline thread_local bool is_keeping = false;
};

/// Describes an `errno`, and names the limit if the user can raise one.
inline std::string describe_errno(int code) {
  return concat(std::generic_category().message(code), code == EMFILE ? "; raise ulimit -n" : "");
}

/// Throws "cannot <action>: <the reason in errno>".
[[noreturn]] inline void throw_system_error(std::string_view action, int code = errno) {
  throw_error("cannot ", action, ": ", describe_errno(code));
}

/// Throws if a file of this size exceeds `ulimit -f`, since Linux would send a fatal signal.
void require_within_file_limit(std::uint64_t bytes, const auto& what) {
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

  /// Returns -1 if there is no descriptor, which `poll` ignores.
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }

  [[nodiscard]] FileDescriptor duplicate() const {
    return {::fcntl(number_, F_DUPFD_CLOEXEC, 0), "duplicate a file descriptor"};
  }

 private:
  int number_ = -1;
};

}  // namespace ddp::detail
