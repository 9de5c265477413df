#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>
#include <functional>
#include <system_error>
#include <thread>
#include <utility>

#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

/// Blocks all signals except faults on this thread while it lives. New threads inherit that.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

/// Starts one of the library's own threads, which leaves signals to the program's threads.
/// Debuggers show `name`, which holds at most 15 characters.
inline std::thread start_helper_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked inherited;
  try {
    return std::thread{[name, body = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    }};
  } catch (const std::system_error& error) {
    throw_system_error("start a thread", error.code().value());
  }
}

/// A word that threads sleep on. `std::atomic::wait` has no timeout and does not cross processes.
using FutexWord = std::atomic<std::uint32_t>;
static_assert(FutexWord::is_always_lock_free && sizeof(FutexWord) == sizeof(std::uint32_t));

/// Sleeps while `word` holds `value`, for at most `limit` (under a second). It may return early.
inline void futex_wait(FutexWord& word, std::uint32_t value, std::chrono::nanoseconds limit) {
  const timespec timeout{.tv_sec = 0, .tv_nsec = limit.count()};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout, nullptr, 0);
}

inline void futex_wake_all(FutexWord& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace ddp::detail
