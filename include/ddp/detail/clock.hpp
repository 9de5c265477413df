#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace ddp::detail {

using Seconds = std::chrono::duration<double>;

using Clock = std::chrono::steady_clock;

class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }

 private:
  Clock::time_point start_ = Clock::now();
};

/// Times a loop, but not the spells in which the process did not run (Ctrl-Z, a suspended machine).
class LapTimer {
 public:
  /// The time since the last call, if any. `longest` is more than a running loop ever takes.
  Seconds lap(Seconds longest) {
    const Clock::time_point previous = std::exchange(last_, Clock::now());
    return previous == Clock::time_point{} ? Seconds{}
                                           : std::min<Seconds>(last_ - previous, longest);
  }

 private:
  Clock::time_point last_{};
};

}  // namespace ddp::detail
