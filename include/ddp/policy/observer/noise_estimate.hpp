#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ddp/detail/numeric.hpp"

namespace ddp {

/// Batches are in the unit of `Loss::count`: samples, or tokens.
struct NoiseReport {
  /// The gradient noise scale. At this batch, training takes twice the fewest steps and twice the
  /// fewest samples that any batch would.
  double critical_batch = 0;
  /// The mean of the recent ones.
  double batch = 0;

  /// What `batch` costs beyond the fewest samples, as a share of them.
  [[nodiscard]] double extra_samples() const { return batch / critical_batch; }
  /// Likewise beyond the fewest steps.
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
/// Their ratio would have one, so each is smoothed first.
class NoiseEstimate {
 public:
  static constexpr std::int64_t least_measurements = 10;

  /// Requires that `small` has the lower count. It passes over numbers that are not finite.
  void add(SquaredNorm small, SquaredNorm large, std::int64_t window) {
    const double signal =
        (large.count * large.value - small.count * small.value) / (large.count - small.count);
    const double noise = (small.value - large.value) / (1 / small.count - 1 / large.count);
    if (!is_finite(signal) || !is_finite(noise)) return;

    // A plain mean at first, so that no start has to be forgotten.
    const double weight = 1 / static_cast<double>(std::min(++measurements_, window));
    signal_ += weight * (signal - signal_);
    noise_ += weight * (noise - noise_);
    batch_ += weight * (large.count - batch_);
  }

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
}  // namespace ddp
