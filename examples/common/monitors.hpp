#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <ddp/policy/observer/json_lines.hpp>
#include <ddp/policy/observer/noise_scale.hpp>
#include <ddp/policy/observer/progress.hpp>
#include <ddp/policy/observer/tensorboard.hpp>
#include <ddp/policy/observer/trace.hpp>

#include "examples/common/training_flags.hpp"

namespace common {

/// Combines the observers that the flags ask for into one. A program that knows which observers it
/// wants can pass them to its trainer directly.
class Monitors {
 public:
  using Role = ddp::role::Observer;

  Monitors(const ddp::World& world, const TrainingFlags& flags, bool estimates_noise = false);

  [[nodiscard]] ddp::StepNeeds needs(std::int64_t steps) const;
  void after_step(const ddp::FinishedStep& step);

  /// Logs a value to each metrics output that is enabled.
  void log(std::int64_t step, std::string_view name, double value);

  /// Returns null unless the noise scale is being measured.
  [[nodiscard]] ddp::NoiseScale* noise() { return noise_ ? &*noise_ : nullptr; }

 private:
  ddp::Progress progress_;
  std::optional<ddp::JsonLines> metrics_;
  std::optional<ddp::TensorBoard> board_;
  std::optional<ddp::Trace> trace_;
  std::optional<ddp::NoiseScale> noise_;
};

}  // namespace common
