#pragma once

#include <algorithm>
#include <cstddef>
#include <thread>

#include "ddp/detail/clock.hpp"

namespace ddp::detail {

DDP_DECL Seconds LapTimer::lap(Seconds longest) {
  const Clock::time_point previous = std::exchange(last_, Clock::now());
  return previous == Clock::time_point{} ? Seconds{} : std::min<Seconds>(last_ - previous, longest);
}

DDP_DECL Seconds quantile_of(std::vector<Seconds> times, double share) {
  const auto place =
      times.begin() + static_cast<std::ptrdiff_t>(static_cast<double>(times.size() - 1) * share);
  std::nth_element(times.begin(), place, times.end());
  return *place;
}

DDP_DECL void poll_until(FunctionRef<bool()> is_done, FunctionRef<void(Seconds)> check) {
  constexpr Seconds spinning_time = std::chrono::milliseconds{20};
  constexpr Seconds longest_sleep = std::chrono::milliseconds{10};
  LapTimer timer;
  for (Seconds waited{}; !is_done(); waited += timer.lap(20 * longest_sleep)) {
    check(waited);
    waited < spinning_time ? std::this_thread::yield()
                           : std::this_thread::sleep_for(std::min(waited / 100, longest_sleep));
  }
}

}  // namespace ddp::detail
