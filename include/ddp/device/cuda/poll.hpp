#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"

namespace ddp::detail {

/// Waits for a GPU or for NCCL, whose blocking calls would never return behind a dead peer.
/// `check(waited)` throws if the wait is in vain. A long wait sleeps, but for so short a part of
/// its length that it is late by a hundredth.
inline void poll_until(FunctionRef<bool()> is_done, FunctionRef<void(Seconds)> check) {
  constexpr Seconds spinning_time = std::chrono::milliseconds{20};
  constexpr Seconds longest_nap = std::chrono::milliseconds{10};
  LapTimer timer;
  for (Seconds waited{}; !is_done(); waited += timer.lap(20 * longest_nap)) {
    check(waited);
    if (waited < spinning_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 100, longest_nap));
    }
  }
}

}  // namespace ddp::detail
