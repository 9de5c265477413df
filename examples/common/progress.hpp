#pragma once

#include <chrono>
#include <cstdint>
#include <ostream>

#include <ddp/step/step_report.hpp>

namespace common {

/// Shows the step, the loss, the speed and the time left: as one line that rewrites itself on a
/// terminal, and as about twenty plain lines elsewhere.
class Progress {
 public:
  /// `resumed_steps` were made by an earlier process.
  Progress(std::int64_t total_steps, std::ostream& out, bool is_terminal,
           std::int64_t resumed_steps = 0)
      : total_steps_{total_steps},
        resumed_steps_{resumed_steps},
        out_{&out},
        is_terminal_{is_terminal} {}

  /// `step` counts from 1.
  void show(std::int64_t step, const ddp::StepReport& report);

 private:
  using Clock = std::chrono::steady_clock;

  std::int64_t total_steps_;
  std::int64_t resumed_steps_;
  std::ostream* out_;
  bool is_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_shown_ = start_;
  double tokens_ = 0;
  double recent_loss_ = 0;  // Summed over `recent_tokens_`, those since the last line.
  double recent_tokens_ = 0;
};

}  // namespace common
