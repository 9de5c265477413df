#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/data/sampler.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/noise_scale.hpp"
#include "ddp/policy/optimizer/groups.hpp"
#include "ddp/policy/selection.hpp"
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

/// Grows a sampler's global batch toward the critical size, and an optimizer's rates with it. It at
/// most doubles the batch at a time, and never shrinks it. Its arguments must outlive it.
class BatchController {
 public:
  /// Starts from the current batch size and `lr`. Throws if `max_batch` or `every_steps` is
  /// below 1.
  template <detail::Fills<role::Optimizer> Policy>
  BatchController(Sampler& sampler, Policy& optimizer, NoiseScale& noise,
                  const BatchControllerOptions& options)
      : sampler_{&sampler},
        noise_{&noise},
        options_{options},
        initial_batch_{sampler.global_batch()} {
    detail::GroupsOf<Policy>::for_each(optimizer, [&](std::size_t /*group*/, auto& own) {
      rates_.push_back({own.lr, [&own](double factor) {
                          own.lr = static_cast<decltype(own.lr)>(own.lr * factor);
                        }});
    });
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

    std::int64_t initial_batch = initial_batch_;
    std::int64_t batch = sampler_->global_batch();
    visit("initial_batch", initial_batch);
    visit("batch", batch);
    const bool keeps_batch = initial_batch == initial_batch_;
    for (std::size_t group = 0; group < rates_.size(); ++group) {
      const Rate& rate = rates_[group];
      double initial_lr = rate.initial;
      visit(group == 0 ? "initial_lr" : detail::concat("initial_lr_", group), initial_lr);
      if (!visit.is_loading() || (initial_lr == rate.initial) == keeps_batch) continue;
      rate.scale(keeps_batch ? rate_factor(initial_batch, batch)
                             : rate_factor(batch, initial_batch));
    }
  }

 private:
  /// The learning rate of one group of parameters.
  struct Rate {
    double initial = 0;
    std::function<void(double)> scale;
  };

  /// Returns the factor on the rates when the batch size goes from `from` to `to`.
  [[nodiscard]] DDP_DECL double rate_factor(std::int64_t from, std::int64_t to) const;

  [[nodiscard]] DDP_DECL std::int64_t batch_after(std::int64_t now) const;

  Sampler* sampler_;
  NoiseScale* noise_;
  BatchControllerOptions options_;
  std::int64_t initial_batch_;
  std::vector<Rate> rates_;
  std::int64_t steps_ = 0;  // It counts from the last decision.
  /// The loss count of one sample, such as its tokens. It is the maximum seen so far, since an
  /// epoch's last batch may be short.
  double count_per_sample_ = 0;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/data/impl/batch_controller.ipp"
#endif
