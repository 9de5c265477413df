#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <span>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/step/finished_step.hpp"

namespace ddp::detail {

inline Seconds median_of(std::vector<Seconds> times) {
  const auto middle = times.begin() + (std::ssize(times) - 1) / 2;
  std::nth_element(times.begin(), middle, times.end());
  return *middle;
}

/// What a rank tells the others of some steps. Medians pass over the odd slow step, such as one
/// with a checkpoint.
struct RankLoad {
  static constexpr std::array parts{&StepTimes::outside, &StepTimes::compute, &StepTimes::waiting,
                                    &StepTimes::update};

  StepTimes mean{};
  StepTimes median{};
  /// The median of all but the waiting, and that estimate's standard error.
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
    RankLoad load{.busy = median_of(each(busy_time))};
    for (const auto part : parts) {
      load.median.*part = median_of(each([&](const StepTimes& step) { return step.*part; }));
      for (const StepTimes& step : steps) load.mean.*part += step.*part / count;
    }
    // For normal noise, sigma is 1.48 median deviations, and a median errs by 1.25 sigma / sqrt(n).
    const Seconds deviation = median_of(
        each([&](const StepTimes& step) { return std::chrono::abs(busy_time(step) - load.busy); }));
    load.error = 1.48 * 1.25 * deviation / std::sqrt(count);
    return load;
  }
};

}  // namespace ddp::detail
