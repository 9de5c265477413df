#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"

namespace ddp::detail {

using Seconds = std::chrono::duration<double>;

using Clock = std::chrono::steady_clock;

class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }

 private:
  Clock::time_point start_ = Clock::now();
};

/// Times a loop, leaving out the time in which the process was stopped or the machine suspended.
class LapTimer {
 public:
  /// Returns the time since the last call, or 0 at first. It is capped at `longest`, which must be
  /// more than an iteration of a running loop ever takes.
  DDP_DECL Seconds lap(Seconds longest);

 private:
  Clock::time_point last_{};
};

/// Returns the time that a `share` of the `times` do not exceed. There must be at least one.
DDP_DECL Seconds quantile_of(std::vector<Seconds> times, double share);

inline Seconds median_of(std::vector<Seconds> times) { return quantile_of(std::move(times), 0.5); }

/// Waits for a GPU or for NCCL, whose blocking calls would never return after a peer's death.
/// `check(waited)` throws to give up. After spinning at first, the loop sleeps for at most a
/// hundredth of the time waited so far, which bounds the added latency.
DDP_DECL void poll_until(FunctionRef<bool()> is_done, FunctionRef<void(Seconds)> check);

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/detail/impl/clock.ipp"
#endif
