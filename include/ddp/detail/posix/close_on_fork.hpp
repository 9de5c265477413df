#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace ddp::detail {

/// The descriptors that a process which the program forks must not keep. A helper that held a
/// rank's sockets or locks would hide the rank's death from its peers.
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

  /// Forks a process that keeps them all, as a rank must.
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

  /// The numbers stay taken, since the child's copies of their owners may yet close them.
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

}  // namespace ddp::detail
