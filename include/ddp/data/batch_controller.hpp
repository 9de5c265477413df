#pragma once

#include <cstdint>
#include <functional>

#include "ddp/count.hpp"
#include "ddp/data/sampler.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/noise_scale.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp {

/// How the learning rate scales with the batch size.
enum class RateRule : std::uint8_t { square_root, linear };

/// The options of a `BatchController`.
struct BatchControllerOptions {
  /// The largest global batch, in samples.
  Count max_batch = 0;
  RateRule rule = RateRule::square_root;
  /// The number of updates between two decisions.
  Count every_steps = 100;
};

/// Grows a sampler's global batch toward the critical size, and an optimizer's rate with it. It at
/// most doubles the batch at a time, and never shrinks it. Its arguments must outlive it.
class BatchController {
 public:
  /// Starts from the current batch size and `lr`. Throws if `max_batch` or `every_steps` is
  /// below 1.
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
  DDP_DECL bool after_step(const StepReport& report);

  /// Saves or loads the controller and the noise estimate. A load restores the sampler's batch size
  /// and the trainer's rate, each unless the program now starts with another value. If only one of
  /// them is restored, this rescales the rate to suit the batch size.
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
    keeps_batch ? rescale_rate(initial_batch, batch) : rescale_rate(batch, initial_batch);
  }

 private:
  /// Rescales the learning rate from the batch size `from` to the batch size `to`.
  DDP_DECL void rescale_rate(std::int64_t from, std::int64_t to);

  [[nodiscard]] DDP_DECL std::int64_t batch_after(std::int64_t now) const;

  Sampler* sampler_;
  NoiseScale* noise_;
  BatchControllerOptions options_;
  std::int64_t initial_batch_;
  double initial_lr_;
  std::function<void(double)> scale_rate_;
  std::int64_t steps_ = 0;  // It counts from the last decision.
  /// The loss count of one sample, such as its tokens. It is the maximum seen so far, since an
  /// epoch's last batch may be short.
  double count_per_sample_ = 0;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/data/impl/batch_controller.ipp"
#endif
