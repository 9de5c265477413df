#pragma once

#include <atomic>
#include <chrono>
#include <ctime>
#include <mutex>
#include <thread>

#include "ddp/detail/clock.hpp"

namespace ddp::detail {

/// Detects that a rank can do nothing until a peer acts. If that holds for all ranks at once, the
/// job is in a deadlock, whichever worlds and communicators they wait in. Any thread may use it.
class StallTimer {
 public:
  static constexpr Seconds limit = std::chrono::seconds{5};
  /// A stall is still reported for a while after its wait has ended. So all ranks must report one
  /// for this last part of the limit.
  static constexpr Seconds confirmation_time = std::chrono::seconds{2};

  /// On a worker thread, this points to the thread that is waiting for it, if any.
  static inline thread_local const std::atomic<std::thread::id>* awaited_by = nullptr;

  /// A waiting thread calls this between sleeps. `waited` is the time since its last progress.
  void note_wait(Seconds waited) {
    const std::lock_guard lock{mutex_};
    if (waited < slack || is_main_thread_away()) restart();
    if (is_main_thread() || (awaited_by != nullptr && *awaited_by == main_thread_))
      main_thread_seen_ = Clock::now();
  }

  /// A rank that computes or resends a packet is not stalled, since either may end the wait.
  [[nodiscard]] bool is_stalled(bool (*is_retransmitting)()) {
    const std::lock_guard lock{mutex_};
    const Seconds busy{static_cast<double>(std::clock() - processor_time_) / CLOCKS_PER_SEC};
    if (is_main_thread_away() || busy > (since_progress_.elapsed() + slack) / 4) restart();
    if (since_progress_.elapsed() > limit - confirmation_time - slack && is_retransmitting())
      restart();
    return !has_other_threads_ && since_progress_.elapsed() > limit - confirmation_time;
  }

  /// Every call of a communicator reports here. Once a second thread of the program has made one,
  /// that thread may make the next at any time, so the rank never counts as stalled again.
  void note_caller() {
    if (awaited_by == nullptr && !is_main_thread()) has_other_threads_ = true;
  }

  /// Returns whether the caller is the thread that runs the rank's function.
  [[nodiscard]] bool is_main_thread() const { return std::this_thread::get_id() == main_thread_; }

 private:
  static constexpr Seconds slack = std::chrono::seconds{1};

  [[nodiscard]] bool is_main_thread_away() const {
    return Clock::now() - main_thread_seen_ > slack;
  }

  void restart() {
    since_progress_ = {};
    processor_time_ = std::clock();
  }

  std::thread::id main_thread_ = std::this_thread::get_id();
  std::atomic<bool> has_other_threads_ = false;
  std::mutex mutex_;
  Clock::time_point main_thread_seen_{};
  Stopwatch since_progress_;
  std::clock_t processor_time_ = 0;
};

}  // namespace ddp::detail
