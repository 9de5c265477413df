#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "ddp/detail/clock.hpp"

namespace ddp::detail {

enum class Activity : std::uint8_t { outside, compute, waiting, update };

/// What a thread's time has gone to. No clock is read until someone has asked for the totals.
class ActivityTimes {
 public:
  /// By activity.
  using Totals = std::array<Seconds, 4>;
  using ReadClock = Clock::time_point (*)();

  static ActivityTimes& of_this_thread() {
    thread_local ActivityTimes sheet;
    return sheet;
  }

  /// Since the first call.
  Totals totals() {
    if (!std::exchange(is_kept_, true)) since_ = now_();
    book();
    return totals_;
  }

  /// Returns the activity so far.
  Activity switch_to(Activity next) {
    if (is_kept_) book();
    return std::exchange(current_, next);
  }

  /// For tests, before the first `totals`.
  void use_clock(ReadClock now) { now_ = now; }

 private:
  void book() {
    const Clock::time_point start = std::exchange(since_, now_());
    totals_[static_cast<std::size_t>(current_)] += since_ - start;
  }

  ReadClock now_ = Clock::now;
  bool is_kept_ = false;
  Activity current_ = Activity::outside;
  Clock::time_point since_{};
  Totals totals_{};
};

/// Books this thread's time to an activity while it lives, but for the spells inside it.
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
