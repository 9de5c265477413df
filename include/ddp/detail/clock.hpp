#pragma once

#include <chrono>

namespace ddp::detail {

using Seconds = std::chrono::duration<double>;

class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace ddp::detail
