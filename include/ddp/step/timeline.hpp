#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/observer/step_event.hpp"

namespace ddp::detail {

/// What happened in one step, and when.
struct StepRecord {
  struct Ready {
    std::size_t tensor = 0;
    Clock::time_point time{};
  };

  /// The events of each stream are in the order of their ends.
  std::vector<StepEvent> events;
  /// The gradients that the last closure announced.
  std::vector<Ready> ready;
};

/// Times a trainer's steps. `lap` reads the host's totals, which `ScopedTimer`s keep. Between
/// `start` and `stop`, each phase also becomes an event on the device's clock, from any thread.
class Timeline {
 public:
  explicit Timeline(Backend& backend) : backend_{&backend} {}

  void start() { is_recording_ = true; }
  [[nodiscard]] bool is_recording() const { return is_recording_; }

  /// Returns where this thread's time has gone since the last call. That is nothing if the last
  /// call was on another thread.
  StepTimes lap() {
    const ActivityTimes::Totals before =
        std::exchange(totals_, ActivityTimes::of_this_thread().totals());
    if (std::exchange(thread_, std::this_thread::get_id()) != std::this_thread::get_id()) return {};
    const auto spent = [&](Activity activity) {
      const auto index = static_cast<std::size_t>(activity);
      return totals_[index] - before[index];
    };
    return {spent(Activity::outside), spent(Activity::compute), spent(Activity::waiting),
            spent(Activity::update)};
  }

  /// Runs `work` as a phase of the compute stream.
  void time(StepEvent::Kind kind, FunctionRef<void()> work) {
    record({.kind = kind}, StreamKind::compute, work);
  }

  /// Runs `work`, which is the event. `stop` fills in its times.
  void record(const StepEvent& event, StreamKind stream, FunctionRef<void()> work) {
    if (!is_recording_) return work();
    std::unique_lock lock{mutex_};
    if (!is_recording_) {  // Another thread has ended the step meanwhile.
      lock.unlock();
      return work();
    }
    if (event.kind == StepEvent::Kind::compute) ready_.clear();
    const std::size_t start = record_time(stream);
    const std::int64_t step = steps_;
    lock.unlock();
    work();
    lock.lock();
    // A call on another of the program's threads may outlast the step.
    if (step == steps_) spans_.push_back({event, start, record_time(stream)});
  }

  void note_ready(std::size_t tensor) {
    if (!is_recording_) return;
    const std::lock_guard lock{mutex_};
    ready_.emplace_back(tensor, record_time(StreamKind::compute));
  }

  /// Returns what was recorded since `start`. The device must have finished the step.
  StepRecord stop() {
    StepRecord step;
    if (!is_recording_.exchange(false)) return step;
    const std::lock_guard lock{mutex_};
    const std::vector<Clock::time_point> times = backend_->take_times();
    recorded_ = 0;
    ++steps_;
    for (const Span& span : std::exchange(spans_, {})) {
      StepEvent& event = step.events.emplace_back(span.event);
      event.start = times[span.start];
      event.end = times[span.end];
    }
    for (const auto& [tensor, index] : std::exchange(ready_, {}))
      step.ready.push_back({tensor, times[index]});
    return step;
  }

 private:
  /// An event, with the indices of its start and its end among the backend's times.
  struct Span {
    StepEvent event;
    std::size_t start = 0;
    std::size_t end = 0;
  };

  std::size_t record_time(StreamKind stream) {
    backend_->record_time(stream);
    return recorded_++;
  }

  Backend* backend_;
  std::thread::id thread_;
  ActivityTimes::Totals totals_{};
  std::atomic<bool> is_recording_ = false;
  std::mutex mutex_;
  std::int64_t steps_ = 0;
  std::size_t recorded_ = 0;
  std::vector<Span> spans_;
  std::vector<std::pair<std::size_t, std::size_t>>
      ready_;  // Tensors, and the indices of their times.
};

}  // namespace ddp::detail
