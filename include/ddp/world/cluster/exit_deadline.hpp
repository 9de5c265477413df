#pragma once

#include <array>
#include <cstdlib>
#include <thread>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/world/abort_state.hpp"

namespace ddp::detail {

/// Ends the process if this still lives `limit` after the job has failed. A rank that is stuck in
/// its own code never hears of the failure, and not every launcher kills it.
class ExitDeadline {
 public:
  ExitDeadline(const AbortState& abort_state, Seconds limit)
      : thread_{start_helper_thread("ddp-deadline",
                                    [this, &abort_state, limit] { watch(abort_state, limit); })} {}

  ExitDeadline(const ExitDeadline&) = delete;
  ExitDeadline& operator=(const ExitDeadline&) = delete;

  ~ExitDeadline() {
    stop_.set();
    thread_.join();
  }

 private:
  void watch(const AbortState& abort_state, Seconds limit) const {
    for (std::array conditions{stop_.is_set(), abort_state.settled()}; !abort_state.is_settled();) {
      sleep_until_any(conditions, Seconds::max());
      if (conditions.front().revents != 0) return;
    }
    if (stop_.wait(limit)) return;
    tell(abort_state.reason());
    std::_Exit(EXIT_FAILURE);
  }

  Event stop_;
  std::thread thread_;
};

}  // namespace ddp::detail
