#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/step/backend/timeline.hpp"

namespace ddp::detail {

/// When each gradient was ready in some steps, from the start of the step's last closure.
class ReadyTimes {
 public:
  /// A gradient that was not announced is ready when the closure returns.
  void add(const StepRecord& record, std::size_t tensors) {
    const auto closure =
        std::find_if(record.events.rbegin(), record.events.rend(),
                     [](const StepEvent& event) { return event.kind == StepEvent::Kind::compute; });
    ++steps_;
    by_tensor_.resize(tensors);
    if (closure == record.events.rend()) return;
    for (std::vector<Seconds>& times : by_tensor_)
      times.emplace_back(closure->end - closure->start);
    for (const StepRecord::Ready& ready : record.ready)
      by_tensor_[ready.tensor].back() = ready.time - closure->start;
  }

  [[nodiscard]] std::int64_t steps() const { return steps_; }

  /// Each tensor's median, in seconds.
  [[nodiscard]] std::vector<double> medians() const {
    std::vector<double> seconds;
    seconds.reserve(by_tensor_.size());
    for (const std::vector<Seconds>& times : by_tensor_)
      seconds.push_back(times.empty() ? 0 : median_of(times).count());
    return seconds;
  }

 private:
  std::int64_t steps_ = 0;
  std::vector<std::vector<Seconds>> by_tensor_;
};

}  // namespace ddp::detail
