#pragma once

#include <sched.h>

#include "ddp/world/stall_timer.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Yields, unless a recent yield was slow. Beside a busy thread, such as the one in the backward
/// pass, a yield lasts that thread's whole time slice, whereas a sleeping thread is woken at once.
inline bool try_to_yield() {
  constexpr std::chrono::microseconds slow{500};
  constexpr std::chrono::milliseconds pause{250};
  thread_local Clock::time_point not_before{};
  const Clock::time_point start = Clock::now();
  if (start < not_before) return false;
  ::sched_yield();
  if (Clock::now() - start > slow) not_before = start + pause;
  return true;
}

DDP_DECL Wait Wait::for_library(Supervisor& supervisor) {
  Wait wait{supervisor};
  wait.sees_progress_ = false;
  return wait;
}

DDP_DECL bool Wait::should_sleep() {
  constexpr std::chrono::microseconds yielding_time{200};
  if (spins_ > 0) {
    --spins_;
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    return false;
  }
  waited_ += timer_.lap(10 * nap);
  if (waited_ < yielding_time && try_to_yield()) return false;
  supervisor_->check_wait(waited_);
  supervisor_->stall_timer().note_wait(sees_progress_ ? waited_ : Seconds{});
  return true;
}

}  // namespace ddp::detail
