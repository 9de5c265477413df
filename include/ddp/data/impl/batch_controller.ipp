#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "ddp/data/batch_controller.hpp"

namespace ddp {

DDP_DECL bool BatchController::after_step(const StepReport& report) {
  if (!report.updated) return false;
  const std::int64_t now = sampler_->global_batch();
  count_per_sample_ = std::max(count_per_sample_, report.count / static_cast<double>(now));
  if (++steps_ < options_.every_steps) return false;
  steps_ = 0;

  const std::int64_t next = batch_after(now);
  if (next <= now) return false;
  sampler_->set_global_batch(next);
  for (const Rate& rate : rates_) rate.scale(rate_factor(now, next));
  return true;
}

DDP_DECL double BatchController::rate_factor(std::int64_t from, std::int64_t to) const {
  const double growth = static_cast<double>(to) / static_cast<double>(from);
  return options_.rule == RateRule::linear ? growth : std::sqrt(growth);
}

DDP_DECL std::int64_t BatchController::batch_after(std::int64_t now) const {
  const std::optional<NoiseReport> noise = noise_->report();
  if (!noise && !noise_->is_drowned()) return now;
  const double twice = 2 * static_cast<double>(now);
  const std::int64_t most = std::min<std::int64_t>(options_.max_batch, sampler_->samples());
  const double wanted = noise ? std::min(twice, noise->critical_batch / count_per_sample_) : twice;
  return wanted < static_cast<double>(most) ? static_cast<std::int64_t>(wanted) : most;
}

}  // namespace ddp
