#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "ddp/detail/clock.hpp"

namespace ddp::detail {

enum class Activity : std::uint8_t { outside, compute, waiting, update };

/// Adds up how long a thread has spent on each activity. It reads no clock until `totals` is first
/// called.
class ActivityTimes {
 public:
  /// The time for each `Activity`.
  using Totals = std::array<Seconds, 4>;
  using ReadClock = Clock::time_point (*)();

  static ActivityTimes& of_this_thread() {
    thread_local ActivityTimes times;
    return times;
  }

  /// Returns the times since the first call.
  Totals totals() {
    if (!std::exchange(is_running_, true)) since_ = now_();
    add_elapsed();
    return totals_;
  }

  /// Returns the activity that ends.
  Activity switch_to(Activity next) {
    if (is_running_) add_elapsed();
    return std::exchange(current_, next);
  }

  /// Lets a test replace the clock, before the first call of `totals`.
  void use_clock(ReadClock now) { now_ = now; }

 private:
  void add_elapsed() {
    const Clock::time_point start = std::exchange(since_, now_());
    totals_[static_cast<std::size_t>(current_)] += since_ - start;
  }

  ReadClock now_ = Clock::now;
  bool is_running_ = false;
  Activity current_ = Activity::outside;
  Clock::time_point since_{};
  Totals totals_{};
};

/// Counts this thread's time as one activity while it lives, except for the timers inside it.
class ScopedTimer {
 public:
  explicit ScopedTimer(Activity activity)
      : outer_{ActivityTimes::of_this_thread().switch_to(activity)} {}
  ScopedTimer(const ScopedTimer&) = delete;
  ScopedTimer& operator=(const ScopedTimer&) = delete;
  ~ScopedTimer() { ActivityTimes::of_this_thread().switch_to(outer_); }

 private:
  Activity outer_;
};

}  // namespace ddp::detail
