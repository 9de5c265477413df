#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/noise_scale.hpp"

namespace ddp {
namespace detail {

DDP_DECL void NoiseEstimate::add(SquaredNorm small, SquaredNorm large, std::int64_t window) {
  const double signal =
      (large.count * large.value - small.count * small.value) / (large.count - small.count);
  const double noise = (small.value - large.value) / (1 / small.count - 1 / large.count);
  if (!is_finite(signal) || !is_finite(noise)) return;

  // The first window is a plain mean, so the initial zeros add no bias.
  const double weight = 1 / static_cast<double>(std::min(++measurements_, window));
  signal_ += weight * (signal - signal_);
  noise_ += weight * (noise - noise_);
  batch_ += weight * (large.count - batch_);
}

inline std::string describe_noise(const std::optional<NoiseReport>& found) {
  if (!found) return "the noise scale cannot be told; try a longer window or a larger batch";
  return concat("the simple noise scale is about ",
                Decimals{found->critical_batch, found->critical_batch < 10 ? 2 : 0},
                " and the recent mean batch is ", Decimals{found->batch, 0},
                "; the critical batch is of that order, and may be a few times more");
}

}  // namespace detail

DDP_DECL NoiseScale::NoiseScale(const NoiseOptions& options) : options_{options} {
  detail::require_at_least(detail::NoiseEstimate::least_measurements, options.window,
                           "the noise scale", "window");
  detail::require_at_least(1, options.every_steps, "the noise scale", "every_steps");
}

DDP_DECL void NoiseScale::after_step(const FinishedStep& step) {
  if (!step.report.updated || step.steps % options_.every_steps != 0) return;

  // Weighted by their counts, unequal parts have the expected norm of one of their mean size.
  const FirstGradient own = step.first_gradient.value_or(FirstGradient{});
  const auto [parts, count, squares] = step.world.sum(
      std::array{own.count > 0 ? 1.0 : 0.0, own.count, own.count * own.norm * own.norm});
  if (parts == 0 || count / parts >= step.report.count) {
    // The short last batch of an epoch is no cause for a warning, so it takes several in a row.
    if (++single_parts_ == detail::NoiseEstimate::least_measurements && step.world.rank() == 0) {
      detail::warn(
          "ddp::NoiseScale needs a batch in two parts: use two ranks, or call accumulate() with a "
          "first micro-batch");
    }
    return;
  }

  single_parts_ = 0;
  estimate_.add({count / parts, squares / count},
                {step.report.count, step.report.grad_norm * step.report.grad_norm},
                options_.window);
  if (step.world.rank() == 0 && options_.log != nullptr &&
      estimate_.measurements() % options_.window == 0)
    *options_.log << detail::concat("ddp: step ", step.steps, ": ",
                                    detail::describe_noise(report()), "\n");
}

}  // namespace ddp
