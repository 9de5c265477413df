#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <optional>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/observer/rank_load.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

struct StragglerOptions {
  /// How many steps each report covers. At least 10.
  Count window = 25;
  /// By what share a rank's own time must exceed the usual one.
  double tolerance = 0.1;
  /// Where rank 0 writes a line when the finding changes. It may be null.
  std::ostream* log = &std::cerr;
};

/// A rank that the others wait for.
struct Straggler {
  enum class Cause : std::uint8_t { outside, compute, update };

  int rank = 0;
  /// The part of `StepTimes` in which it loses most.
  Cause cause = Cause::compute;
  /// What it adds to a step, by the upper quartile of its times.
  std::chrono::duration<double> delay{};
};

/// It is the same on every rank.
struct StragglerReport {
  /// Each rank's mean step. Empty until the first window is over.
  std::vector<StepTimes> ranks{};
  /// The worst, if there is one.
  std::optional<Straggler> straggler{};
};

/// Names the rank that causes the waiting. All ranks take equally long for a step, and the fast
/// ones wait longest, so it compares the time that they do not wait. It costs one small gather a
/// window.
class Stragglers {
 public:
  using Role = role::Observer;

  Stragglers() : Stragglers{StragglerOptions{}} {}

  explicit Stragglers(const StragglerOptions& options) : options_{options} {
    detail::require_at_least(10, options.window, "stragglers", "window");
    if (!detail::is_non_negative(options.tolerance))
      detail::throw_error("the straggler option 'tolerance' cannot be ", options.tolerance);
  }

  void after_step(const FinishedStep& step) {
    window_.push_back(step.times);
    if (std::ssize(window_) < options_.window) return;
    const std::vector<detail::RankLoad> loads =
        step.world.all_gather(detail::RankLoad::of(window_));
    window_.clear();
    report_.ranks.clear();
    for (const detail::RankLoad& load : loads) report_.ranks.push_back(load.mean);
    const std::optional<Straggler> before = std::exchange(report_.straggler, find(loads));
    if (step.world.rank() == 0 && options_.log != nullptr) announce(before, step);
  }

  /// Of the last full window.
  [[nodiscard]] const StragglerReport& report() const { return report_; }

 private:
  /// A delay must be this many standard errors, and longer than a scheduler's own unevenness.
  static constexpr double least_errors = 5;
  static constexpr detail::Seconds least_delay = std::chrono::microseconds{100};

  [[nodiscard]] std::optional<Straggler> find(std::vector<detail::RankLoad> others) const {
    if (others.size() < 2) return std::nullopt;
    const auto slowest = std::max_element(
        others.begin(), others.end(), [](const auto& a, const auto& b) { return a.busy < b.busy; });
    const detail::RankLoad suspect = *slowest;
    const auto rank = static_cast<int>(slowest - others.begin());
    others.erase(slowest);
    const auto usual = [&](auto measure) {
      std::vector<detail::Seconds> times(others.size());
      std::transform(others.begin(), others.end(), times.begin(), measure);
      return detail::median_of(std::move(times));
    };
    const detail::Seconds busy = usual([](const auto& load) { return load.busy; });
    const detail::Seconds error{std::hypot(
        suspect.error.count(), usual([](const auto& load) { return load.error; }).count())};
    const detail::Seconds delay = suspect.busy - busy;
    if (delay <= std::max({options_.tolerance * busy, least_errors * error, least_delay}))
      return std::nullopt;

    const auto excess = [&](detail::Seconds StepTimes::* part) {
      return suspect.upper_quartile.*part -
             usual([&](const auto& load) { return load.upper_quartile.*part; });
    };
    const std::array by_cause{excess(&StepTimes::outside), excess(&StepTimes::compute),
                              excess(&StepTimes::update)};
    const auto cause = std::max_element(by_cause.begin(), by_cause.end()) - by_cause.begin();
    return Straggler{rank, static_cast<Straggler::Cause>(cause), delay};
  }

  void announce(const std::optional<Straggler>& before, const FinishedStep& step) const {
    constexpr std::array places{"outside the step", "in compute", "in the update"};
    const std::optional<Straggler>& now = report_.straggler;
    const auto opening = [&](const Straggler& straggler) {
      return detail::concat("ddp: step ", step.steps, ": ",
                            detail::supervisor_of(step.world).topology().describe(straggler.rank));
    };
    if (now && (!before || before->rank != now->rank || before->cause != now->cause)) {
      *options_.log << detail::concat(opening(*now), " holds the others up by ",
                                      std::round(now->delay.count() * 1e4) / 10, " ms a step, ",
                                      places[static_cast<std::size_t>(now->cause)], "\n");
    } else if (before && !now) {
      *options_.log << opening(*before) + " keeps up again\n";
    }
  }

  StragglerOptions options_;
  std::vector<StepTimes> window_;
  StragglerReport report_;
};

}  // namespace ddp
