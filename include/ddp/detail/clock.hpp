#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace ddp::detail {

using Seconds = std::chrono::duration<double>;

class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }

  /// Restarts, and returns the time that had elapsed, but at most `longest`. A caller that looks
  /// more often than that leaves out time in which it did not run (Ctrl-Z, a suspended machine).
  Seconds lap(Seconds longest) {
    const Clock::time_point previous = std::exchange(start_, Clock::now());
    return std::min<Seconds>(start_ - previous, longest);
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace ddp::detail
