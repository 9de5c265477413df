#include "examples/common/monitors.hpp"

#include <cstdint>
#include <optional>
#include <string_view>

namespace common {

Monitors::Monitors(const ddp::World& world, const TrainingFlags& flags, bool estimates_noise)
    : progress_{{.total_steps = flags.steps, .unit = "tokens"}} {
  if (!flags.metrics.empty()) metrics_.emplace(world, flags.metrics);
  if (!flags.tensorboard.empty()) board_.emplace(world, flags.tensorboard);
  if (!flags.trace.empty()) trace_.emplace(world, flags.trace);
  if (estimates_noise) noise_.emplace();
}

ddp::StepNeeds Monitors::needs(std::int64_t steps) const {
  ddp::StepNeeds all;
  if (trace_) all |= trace_->needs(steps);
  if (noise_) all |= noise_->needs(steps);
  return all;
}

void Monitors::after_step(const ddp::FinishedStep& step) {
  progress_.after_step(step);
  if (metrics_) metrics_->after_step(step);
  if (board_) board_->after_step(step);
  if (trace_) trace_->after_step(step);
  if (!noise_) return;
  noise_->after_step(step);
  if (const std::optional<ddp::NoiseReport> report = noise_->report())
    log(step.steps, "critical_batch", report->critical_batch);
}

void Monitors::log(std::int64_t step, std::string_view name, double value) {
  if (metrics_) metrics_->log(step, name, value);
  if (board_) board_->log(step, name, value);
}

}  // namespace common
