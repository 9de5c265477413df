#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <utility>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/stragglers.hpp"
#include "ddp/world/mesh.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {
namespace detail {

/// A summary of one rank's times in a window. The upper quartile ignores a rare slow step, such as
/// one with a checkpoint, but not a loader that stalls at every third step.
struct RankLoad {
  static constexpr std::array parts{&StepTimes::outside, &StepTimes::compute, &StepTimes::waiting,
                                    &StepTimes::update};

  StepTimes mean{};
  StepTimes upper_quartile{};
  /// The upper quartile of the time not spent waiting, and that estimate's standard error.
  Seconds busy{};
  Seconds error{};

  /// Requires at least one step.
  static RankLoad of(std::span<const StepTimes> steps) {
    const auto each = [&](auto measure) {
      std::vector<Seconds> times(steps.size());
      std::transform(steps.begin(), steps.end(), times.begin(), measure);
      return times;
    };
    const auto busy_time = [](const StepTimes& step) {
      return step.outside + step.compute + step.update;
    };
    const auto count = static_cast<double>(steps.size());
    RankLoad load{.busy = quantile_of(each(busy_time), 0.75)};
    for (const auto part : parts) {
      load.upper_quartile.*part =
          quantile_of(each([&](const StepTimes& step) { return step.*part; }), 0.75);
      for (const StepTimes& step : steps) load.mean.*part += step.*part / count;
    }
    // For normal noise, sigma is 1.48 median deviations, and a quartile errs by 1.36 sigma /
    // sqrt(n).
    const Seconds median = median_of(each(busy_time));
    const Seconds deviation = median_of(
        each([&](const StepTimes& step) { return std::chrono::abs(busy_time(step) - median); }));
    load.error = 1.48 * 1.36 * deviation / std::sqrt(count);
    return load;
  }
};

/// Returns the busiest rank, if its delay is significant.
inline std::optional<Straggler> find_straggler(std::vector<RankLoad> others, double tolerance) {
  // A delay must be this many standard errors, and longer than the scheduler's own jitter.
  constexpr double least_errors = 5;
  constexpr Seconds least_delay = std::chrono::microseconds{100};
  if (others.size() < 2) return std::nullopt;
  const auto slowest = std::max_element(
      others.begin(), others.end(), [](const auto& a, const auto& b) { return a.busy < b.busy; });
  const RankLoad suspect = *slowest;
  const auto rank = static_cast<int>(slowest - others.begin());
  others.erase(slowest);
  const auto usual = [&](auto measure) {
    std::vector<Seconds> times(others.size());
    std::transform(others.begin(), others.end(), times.begin(), measure);
    return median_of(std::move(times));
  };
  const Seconds busy = usual([](const auto& load) { return load.busy; });
  const Seconds error{std::hypot(suspect.error.count(),
                                 usual([](const auto& load) { return load.error; }).count())};
  const Seconds delay = suspect.busy - busy;
  if (delay <= std::max({tolerance * busy, least_errors * error, least_delay})) return std::nullopt;

  const auto excess = [&](Seconds StepTimes::* part) {
    return suspect.upper_quartile.*part -
           usual([&](const auto& load) { return load.upper_quartile.*part; });
  };
  const std::array by_cause{excess(&StepTimes::outside), excess(&StepTimes::compute),
                            excess(&StepTimes::update)};
  const auto cause = std::max_element(by_cause.begin(), by_cause.end()) - by_cause.begin();
  return Straggler{rank, static_cast<Straggler::Cause>(cause), delay};
}

/// Returns a stage that is too heavy. Each is judged by its fastest rank, so that one slow machine
/// is not taken for it. The ranks that hold one stage are consecutive.
inline std::optional<Straggler> find_heavy_stage(std::span<const RankLoad> loads,
                                                 int pipeline_ranks, double tolerance) {
  const std::ptrdiff_t holders = std::ssize(loads) / pipeline_ranks;
  std::vector<RankLoad> fastest;
  for (auto first = loads.begin(); first != loads.end(); first += holders) {
    fastest.push_back(*std::min_element(
        first, first + holders, [](const auto& a, const auto& b) { return a.busy < b.busy; }));
  }
  const std::optional<Straggler> found = find_straggler(std::move(fastest), tolerance);
  if (!found || found->cause == Straggler::Cause::outside) return std::nullopt;
  return Straggler{found->rank * static_cast<int>(holders), found->cause, found->delay,
                   found->rank};
}

}  // namespace detail

DDP_DECL Stragglers::Stragglers(const StragglerOptions& options) : options_{options} {
  detail::require_at_least(10, options.window, "stragglers", "window");
  if (!detail::is_non_negative(options.tolerance))
    detail::throw_error("the straggler option 'tolerance' cannot be ", options.tolerance);
}

DDP_DECL void Stragglers::after_step(const FinishedStep& step) {
  window_.push_back(step.times);
  if (std::ssize(window_) < options_.window) return;
  const std::vector<detail::RankLoad> loads = step.world.all_gather(detail::RankLoad::of(window_));
  window_.clear();
  report_.ranks.clear();
  for (const detail::RankLoad& load : loads) report_.ranks.push_back(load.mean);
  const std::optional<Straggler> stage = detail::find_heavy_stage(
      loads, step.mesh != nullptr ? step.mesh->pipeline().size() : 1, options_.tolerance);
  const std::optional<Straggler> before = std::exchange(
      report_.straggler, stage ? stage : detail::find_straggler(loads, options_.tolerance));
  if (step.world.rank() == 0 && options_.log != nullptr) announce(before, step);
}

DDP_DECL void Stragglers::announce(const std::optional<Straggler>& before,
                                   const FinishedStep& step) const {
  constexpr std::array places{"outside the step", "in compute", "in the update"};
  const std::optional<Straggler>& now = report_.straggler;
  const auto opening = [&](const Straggler& straggler) {
    std::string name = detail::supervisor_of(step.world).topology().describe(straggler.rank);
    if (straggler.stage) {
      const bool has_more = step.mesh->stages() > step.mesh->pipeline().size();
      name =
          detail::concat("stage ", *straggler.stage, has_more ? " or another on " : " on ", name);
    }
    return detail::concat("ddp: step ", step.steps, ": ", name);
  };
  if (now && (!before || before->rank != now->rank || before->cause != now->cause)) {
    *options_.log << detail::concat(opening(*now), " holds the others up by ",
                                    std::round(now->delay.count() * 1e4) / 10, " ms a step, ",
                                    places[static_cast<std::size_t>(now->cause)],
                                    now->stage ? "; give it fewer layers\n" : "\n");
  } else if (before && !now) {
    *options_.log << opening(*before) + " keeps up again\n";
  }
}

}  // namespace ddp
