#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/policy/observer/finished_step.hpp"

namespace ddp::detail {

/// What a rank tells the others of some steps. An upper quartile passes over the odd slow step,
/// such as one with a checkpoint, but not over a loader that stalls at every third.
struct RankLoad {
  static constexpr std::array parts{&StepTimes::outside, &StepTimes::compute, &StepTimes::waiting,
                                    &StepTimes::update};

  StepTimes mean{};
  StepTimes upper_quartile{};
  /// The upper quartile of all but the waiting, and that estimate's standard error.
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

}  // namespace ddp::detail
