#pragma once

#include <cstdint>
#include <iostream>
#include <optional>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// What `NoiseScale` has found. Batches are in the unit of `Loss::count`, such as samples or
/// tokens.
struct NoiseReport {
  /// The gradient noise scale. At this batch, training takes twice the fewest steps and twice the
  /// fewest samples that any batch would.
  double critical_batch = 0;
  /// The mean size of the recent batches.
  double batch = 0;

  /// Returns how many more samples than the fewest `batch` needs, as a fraction of the fewest.
  [[nodiscard]] double extra_samples() const { return batch / critical_batch; }
  /// Returns how many more steps than the fewest `batch` needs, as a fraction of the fewest.
  [[nodiscard]] double extra_steps() const { return critical_batch / batch; }
};

namespace detail {

/// The squared norm of the mean gradient of some samples.
struct SquaredNorm {
  double count = 0;
  double value = 0;
};

/// The noise scale S / G of McCandlish et al. (arXiv:1812.06162, appendix A). G is the squared norm
/// of the true gradient, and S the variance of one sample's, summed over the parameters.
///
/// A batch of b has an expected squared norm of G + S / b, so two sizes give both without bias.
/// Their ratio would be biased, so each is smoothed first.
class NoiseEstimate {
 public:
  static constexpr std::int64_t least_measurements = 10;

  /// Requires that `small` has the lower count. It ignores a measurement that is not finite.
  DDP_DECL void add(SquaredNorm small, SquaredNorm large, std::int64_t window);

  [[nodiscard]] std::int64_t measurements() const { return measurements_; }

  [[nodiscard]] std::optional<NoiseReport> report() const {
    if (measurements_ < least_measurements || signal_ <= 0 || noise_ <= 0) return std::nullopt;
    return NoiseReport{noise_ / signal_, batch_};
  }

  [[nodiscard]] bool is_drowned() const {
    return measurements_ >= least_measurements && signal_ <= 0 && noise_ > 0;
  }

  void visit_state(auto&& visit) {
    visit("measurements", measurements_);
    visit("signal", signal_);
    visit("noise", noise_);
    visit("batch", batch_);
  }

 private:
  std::int64_t measurements_ = 0;
  double signal_ = 0;
  double noise_ = 0;
  double batch_ = 0;
};

}  // namespace detail
/// The options of `NoiseScale`.
struct NoiseOptions {
  /// About how many measurements the estimate remembers. It must be at least 10.
  Count window = 100;
  /// The updates between measurements. Each reads the gradient again, and costs one small sum.
  Count every_steps = 1;
  /// Where rank 0 writes a line after each window. It may be null.
  std::ostream* log = &std::cerr;
};

/// An observer that estimates the simple noise scale, which gives the order of the critical batch
/// size. It compares the norm of the step's gradient with those of the ranks' first closures, so it
/// needs two ranks or two micro-batches. All ranks must have it.
class NoiseScale {
 public:
  using Role = role::Observer;

  /// Uses the default options.
  NoiseScale() : NoiseScale{NoiseOptions{}} {}

  /// Makes an observer that has no estimate yet.
  DDP_DECL explicit NoiseScale(const NoiseOptions& options);

  /// Asks for the norm of the first gradient in each step that will be measured.
  [[nodiscard]] StepNeeds needs(std::int64_t steps) const {
    return {.first_gradient = (steps + 1) % options_.every_steps == 0};
  }

  /// Collective. Adds a measurement to the estimate after every `every_steps` updates.
  DDP_DECL void after_step(const FinishedStep& step);

  /// Returns the estimate, which is the same on every rank. There is none before ten measurements,
  /// or while the noise is too large to measure the gradient.
  [[nodiscard]] std::optional<NoiseReport> report() const { return estimate_.report(); }

  /// Returns whether the noise is that large. The critical batch is then far above the present one.
  [[nodiscard]] bool is_drowned() const { return estimate_.is_drowned(); }

  /// Lets a checkpoint save the estimate as an extra.
  void visit_state(auto&& visit) { estimate_.visit_state(visit); }

 private:
  NoiseOptions options_;
  detail::NoiseEstimate estimate_;
  std::int64_t single_parts_ = 0;  // This counts consecutive steps whose batch had one part.
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/observer/impl/noise_scale.ipp"
#endif
