#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>

#include "ddp/count.hpp"
#include "ddp/data/sampler.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/noise_scale.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp {

/// How the rate follows the batch.
enum class RateRule : std::uint8_t { square_root, linear };

struct BatchControllerOptions {
  /// The largest global batch, in samples.
  Count max_batch = 0;
  RateRule rule = RateRule::square_root;
  /// The updates between two changes.
  Count every_steps = 100;
};

/// Grows a sampler's global batch toward the critical one, and an optimizer's rate with it. It at
/// most doubles the batch at a time, and never shrinks it. What it is given must outlive it.
class BatchController {
 public:
  template <Optimizer O>
  BatchController(Sampler& sampler, O& optimizer, NoiseScale& noise,
                  const BatchControllerOptions& options)
      : sampler_{&sampler},
        noise_{&noise},
        options_{options},
        initial_batch_{sampler.global_batch()},
        initial_lr_{optimizer.lr},
        scale_rate_{[&optimizer](double factor) {
          optimizer.lr = static_cast<decltype(optimizer.lr)>(optimizer.lr * factor);
        }} {
    detail::require_at_least(1, options.max_batch, "a batch controller", "max_batch");
    detail::require_at_least(1, options.every_steps, "a batch controller", "every_steps");
  }

  /// Call it after each step, on every rank. Returns whether the batch has grown.
  bool after_step(const StepReport& report) {
    if (!report.updated) return false;
    const std::int64_t now = sampler_->global_batch();
    count_per_sample_ = std::max(count_per_sample_, report.count / static_cast<double>(now));
    if (++steps_ < options_.every_steps) return false;
    steps_ = 0;

    const std::int64_t next = batch_after(now);
    if (next <= now) return false;
    sampler_->set_global_batch(next);
    follow(now, next);
    return true;
  }

  /// As an extra of a checkpoint it also keeps the estimate. The sampler keeps the batch, and the
  /// trainer the rate, each unless it was built with another. If only one of them was, this makes
  /// the rate suit the batch again.
  void visit_state(auto&& visit) {
    visit("noise", *noise_);
    visit("steps", steps_);
    visit("count_per_sample", count_per_sample_);

    double initial_lr = initial_lr_;
    std::int64_t initial_batch = initial_batch_;
    std::int64_t batch = sampler_->global_batch();
    visit("initial_lr", initial_lr);
    visit("initial_batch", initial_batch);
    visit("batch", batch);
    const bool keeps_rate = initial_lr == initial_lr_;
    const bool keeps_batch = initial_batch == initial_batch_;
    if (!visit.is_loading() || keeps_rate == keeps_batch) return;
    keeps_batch ? follow(initial_batch, batch) : follow(batch, initial_batch);
  }

 private:
  /// Turns a rate that suits one batch into one for another.
  void follow(std::int64_t from, std::int64_t to) {
    const double growth = static_cast<double>(to) / static_cast<double>(from);
    scale_rate_(options_.rule == RateRule::linear ? growth : std::sqrt(growth));
  }

  [[nodiscard]] std::int64_t batch_after(std::int64_t now) const {
    const std::optional<NoiseReport> noise = noise_->report();
    if (!noise && !noise_->is_drowned()) return now;
    const double twice = 2 * static_cast<double>(now);
    const std::int64_t most = std::min<std::int64_t>(options_.max_batch, sampler_->samples());
    const double wanted =
        noise ? std::min(twice, noise->critical_batch / count_per_sample_) : twice;
    return wanted < static_cast<double>(most) ? static_cast<std::int64_t>(wanted) : most;
  }

  Sampler* sampler_;
  NoiseScale* noise_;
  BatchControllerOptions options_;
  std::int64_t initial_batch_;
  double initial_lr_;
  std::function<void(double)> scale_rate_;
  std::int64_t steps_ = 0;  // Since the last decision.
  /// In the noise scale's unit, such as tokens. The largest, since an epoch's last batch may be
  /// short.
  double count_per_sample_ = 0;
};

}  // namespace ddp
