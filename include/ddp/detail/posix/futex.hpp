#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace ddp::detail {

/// A word to sleep on. `std::atomic::wait` has no timeout and does not cross processes.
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
