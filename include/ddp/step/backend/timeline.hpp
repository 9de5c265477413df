#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/stamps.hpp"
#include "ddp/policy/observer/step_event.hpp"

namespace ddp::detail {

/// What happened in one step, and when.
struct StepRecord {
  struct Ready {
    std::size_t tensor = 0;
    Clock::time_point time{};
  };

  /// In the order of their ends, within a lane.
  std::vector<StepEvent> events;
  /// The announcements of the last closure.
  std::vector<Ready> ready;
};

/// Records a step, from any thread. Until `start`, it only tests a flag.
class Timeline {
 public:
  explicit Timeline(Stamps& stamps) : stamps_{&stamps} {}

  void start() { is_on_ = true; }

  /// Runs `work`, which is the event. Its times are filled in later.
  void time(const StepEvent& event, FunctionRef<void()> work) {
    if (!is_on_) return work();
    using enum StepEvent::Kind;
    const Lane lane =
        event.kind == reduce || event.kind == gather ? Lane::communication : Lane::compute;

    std::unique_lock lock{mutex_};
    if (event.kind == compute) ready_.clear();
    const std::size_t start = stamp(lane);
    lock.unlock();
    work();
    lock.lock();
    spans_.push_back({event, start, stamp(lane)});
  }

  void note_ready(std::size_t tensor) {
    if (!is_on_) return;
    const std::lock_guard lock{mutex_};
    ready_.emplace_back(tensor, stamp(Lane::compute));
  }

  /// Once the device has finished the step. Empty if it was not started.
  StepRecord stop() {
    StepRecord record;
    if (!is_on_.exchange(false)) return record;

    const std::lock_guard lock{mutex_};
    const std::vector<Clock::time_point> times = stamps_->take();
    stamped_ = 0;
    for (const Span& span : std::exchange(spans_, {})) {
      StepEvent& event = record.events.emplace_back(span.event);
      event.start = times[span.start];
      event.end = times[span.end];
    }
    for (const auto& [tensor, number] : std::exchange(ready_, {}))
      record.ready.push_back({tensor, times[number]});
    return record;
  }

 private:
  struct Span {
    StepEvent event;
    /// The numbers of its stamps.
    std::size_t start = 0;
    std::size_t end = 0;
  };

  std::size_t stamp(Lane lane) {
    stamps_->stamp(lane);
    return stamped_++;
  }

  Stamps* stamps_;
  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  std::size_t stamped_ = 0;
  std::vector<Span> spans_;
  std::vector<std::pair<std::size_t, std::size_t>> ready_;  // Tensors, and their stamps.
};

}  // namespace ddp::detail
