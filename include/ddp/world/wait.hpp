#pragma once

#include <poll.h>
#include <sched.h>

#include <array>
#include <chrono>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// The backoff of one wait for a peer. It spins first, since a running peer answers in
/// microseconds. Then it yields and lets its caller sleep, since the peer may need this core.
class Wait {
 public:
  /// The longest that a caller may sleep between two calls of `should_sleep`.
  static constexpr std::chrono::milliseconds nap{20};

  /// `spins` is the number of attempts that are cheap enough to make without yielding the core.
  explicit Wait(Supervisor& supervisor, int spins = 0) : supervisor_{&supervisor}, spins_{spins} {}

  /// Returns a wait that never counts as a stall, for a library that may be moving data unseen.
  static Wait for_library(Supervisor& supervisor) {
    Wait wait{supervisor};
    wait.sees_progress_ = false;
    return wait;
  }

  /// Call it after each attempt that found nothing. Throws if the job has failed or timed out.
  [[nodiscard]] bool should_sleep() {
    if (spins_ > 0) {
      --spins_;
      relax();
      return false;
    }
    waited_ += timer_.lap(10 * nap);
    if (waited_ < yielding_time && try_to_yield()) return false;
    supervisor_->check_wait(waited_);
    supervisor_->stall_timer().note_wait(sees_progress_ ? waited_ : Seconds{});
    return true;
  }

  /// Calls `should_sleep`, and if that is true, sleeps until one of the sockets is ready.
  void for_sockets(pollfd first, pollfd second = no_socket) {
    if (!should_sleep()) return;
    std::array conditions{first, second, supervisor_->abort_state().aborted_event()};
    sleep_until_any(conditions, nap);
  }

  static constexpr pollfd no_socket{-1, 0, 0};

 private:
  static constexpr std::chrono::microseconds yielding_time{200};

  /// Yields, unless a recent yield was slow. Beside a busy thread, such as the one in the backward
  /// pass, a yield lasts that thread's whole time slice, whereas a sleeper is woken at once.
  static bool try_to_yield() {
    constexpr std::chrono::microseconds slow{500};
    constexpr std::chrono::milliseconds pause{250};
    thread_local Clock::time_point not_before{};
    const Clock::time_point start = Clock::now();
    if (start < not_before) return false;
    ::sched_yield();
    if (Clock::now() - start > slow) not_before = start + pause;
    return true;
  }

  static void relax() {
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Supervisor* supervisor_;
  int spins_;
  bool sees_progress_ = true;
  LapTimer timer_;
  Seconds waited_{};
};

}  // namespace ddp::detail
