#pragma once

#include <cstddef>
#include <cstdint>
#include <thread>
#include <tuple>
#include <utility>

#include "ddp/detail/meta.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Cuts a thread's timesheet into steps.
class StepTimer {
 public:
  /// Since the last call. A step that follows a move to another thread counts as none.
  StepTimes lap() {
    ActivityTimes& sheet = ActivityTimes::of_this_thread();
    const ActivityTimes::Totals before = std::exchange(totals_, sheet.totals());
    if (std::exchange(thread_, std::this_thread::get_id()) != std::this_thread::get_id()) return {};
    const auto spent = [&](Activity activity) {
      const auto index = static_cast<std::size_t>(activity);
      return totals_[index] - before[index];
    };
    return {spent(Activity::outside), spent(Activity::compute), spent(Activity::waiting),
            spent(Activity::update)};
  }

 private:
  std::thread::id thread_;
  ActivityTimes::Totals totals_{};
};

template <Observer Watcher>
StepNeeds needs_of(const Watcher& watcher, std::int64_t steps) {
  if constexpr (requires { watcher.needs(steps); }) {
    return watcher.needs(steps);
  } else {
    static_assert(
        !requires { &Watcher::needs; },
        "ddp: an observer's needs must be `ddp::StepNeeds needs(std::int64_t steps) const`.");
    return {};
  }
}

template <class List>
class Observers;

/// A trainer's observers.
template <Observer... Watchers>
class Observers<TypeList<Watchers...>> {
 public:
  static constexpr bool are_any = sizeof...(Watchers) > 0;

  /// See `take_policy`.
  template <class... Given>
  static Observers take([[maybe_unused]] World& world, [[maybe_unused]] Given&... given) {
    return Observers{std::tuple<Watchers...>{take_policy<Watchers, Given...>(world, given...)...}};
  }

  /// The first step's time counts from here.
  void start() {
    if constexpr (are_any) timer_.lap();
  }

  /// For the step that follows `steps` updates.
  [[nodiscard]] StepNeeds needs([[maybe_unused]] std::int64_t steps) const {
    StepNeeds all;
    ((all |= needs_of(std::get<Watchers>(watchers_), steps)), ...);
    return all;
  }

  void tell(FinishedStep step) {
    step.times = timer_.lap();
    (tell_one(std::get<Watchers>(watchers_), step), ...);
  }

  template <OneOf<Watchers...> Watcher>
  [[nodiscard]] Watcher& get() {
    return std::get<Watcher>(watchers_);
  }

 private:
  explicit Observers(std::tuple<Watchers...> watchers) : watchers_{std::move(watchers)} {}

  /// The step has been made, so it must return. The program's next call throws `Regrouped` again.
  static void tell_one(auto& watcher, const FinishedStep& step) {
    try {
      watcher.after_step(step);
    } catch (const Regrouped&) {
      if (!supervisor_of(step.world).abort_state().is_regrouping()) throw;
    }
  }

  std::tuple<Watchers...> watchers_;
  StepTimer timer_;
};

}  // namespace ddp::detail
