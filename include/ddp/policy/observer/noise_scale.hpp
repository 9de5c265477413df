#pragma once

#include <array>
#include <cstdint>
#include <iostream>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/observer/noise_estimate.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

struct NoiseOptions {
  /// About how many measurements the estimate remembers. At least 10.
  Count window = 100;
  /// In updates. A measurement reads the gradient once more, and costs one small sum.
  Count every_steps = 1;
  /// Where rank 0 writes a line after each window. It may be null.
  std::ostream* log = &std::cerr;
};

/// Estimates the simple noise scale, which gives the order of the critical batch size. It compares
/// the norm of the step's gradient with those of the ranks' first closures, so it needs two ranks
/// or two micro-batches. All ranks must have it.
class NoiseScale {
 public:
  using Role = role::Observer;

  NoiseScale() : NoiseScale{NoiseOptions{}} {}

  explicit NoiseScale(const NoiseOptions& options) : options_{options} {
    detail::require_at_least(detail::NoiseEstimate::least_measurements, options.window,
                             "the noise scale", "window");
    detail::require_at_least(1, options.every_steps, "the noise scale", "every_steps");
  }

  [[nodiscard]] StepNeeds needs(std::int64_t steps) const {
    return {.first_gradient = (steps + 1) % options_.every_steps == 0};
  }

  void after_step(const FinishedStep& step) {
    if (!step.report.updated || step.steps % options_.every_steps != 0) return;

    // Weighted by their counts, unequal parts have the expected norm of one of their mean size.
    const FirstGradient own = step.first_gradient.value_or(FirstGradient{});
    const auto [parts, count, squares] = step.world.sum(
        std::array{own.count > 0 ? 1.0 : 0.0, own.count, own.count * own.norm * own.norm});
    if (parts == 0 || count / parts >= step.report.count) return note_single_part(step);

    single_parts_ = 0;
    estimate_.add({count / parts, squares / count},
                  {step.report.count, step.report.grad_norm * step.report.grad_norm},
                  options_.window);
    if (step.world.rank() == 0 && options_.log != nullptr &&
        estimate_.measurements() % options_.window == 0)
      *options_.log << detail::concat("ddp: step ", step.steps, ": ", describe(), "\n");
  }

  /// The same on every rank. There is none before ten measurements, or while the noise drowns the
  /// gradient.
  [[nodiscard]] std::optional<NoiseReport> report() const { return estimate_.report(); }

  /// Whether that is why there is none. The critical batch is then far above the present one.
  [[nodiscard]] bool is_drowned() const { return estimate_.is_drowned(); }

  /// So it can be an extra of a checkpoint.
  void visit_state(auto&& visit) { estimate_.visit_state(visit); }

 private:
  /// The short last batch of an epoch is no cause for a warning.
  void note_single_part(const FinishedStep& step) {
    if (++single_parts_ != detail::NoiseEstimate::least_measurements || step.world.rank() != 0)
      return;
    detail::warn(
        "ddp::NoiseScale needs a batch in two parts: use two ranks, or call accumulate() with a "
        "first micro-batch");
  }

  [[nodiscard]] std::string describe() const {
    using detail::Decimals;
    const std::optional<NoiseReport> found = report();
    if (!found) return "the noise scale cannot be told; try a longer window or a larger batch";
    return detail::concat("the simple noise scale is about ",
                          Decimals{found->critical_batch, found->critical_batch < 10 ? 2 : 0},
                          " and the recent mean batch is ", Decimals{found->batch, 0},
                          "; the critical batch is of that order, and may be a few times more");
  }

  NoiseOptions options_;
  detail::NoiseEstimate estimate_;
  std::int64_t single_parts_ = 0;  // In a row.
};

}  // namespace ddp
