#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

struct ProgressOptions {
  /// Where the run ends, or 0 if that is not known.
  Count total_steps = 0;
  /// What `Loss::count` counts.
  std::string unit = "samples";
  /// It may be null.
  std::ostream* log = &std::cout;
  /// Whether one line is written over and over. By default it is if `log` is a terminal.
  std::optional<bool> in_place{};
};

/// Rank 0 shows the step, the recent loss, the speed and the time left: as one line that rewrites
/// itself on a terminal, and as about twenty plain lines elsewhere.
class Progress {
 public:
  using Role = role::Observer;

  Progress() : Progress{ProgressOptions{}} {}

  explicit Progress(ProgressOptions options)
      : options_{std::move(options)},
        in_place_{options_.in_place.value_or(is_terminal(options_.log))} {
    detail::require_at_least(0, options_.total_steps, "a progress line", "total_steps");
  }

  void after_step(const FinishedStep& step) {
    if (step.world.rank() != 0 || options_.log == nullptr) return;

    // What came before the first step, such as loading a checkpoint, does not recur.
    const bool is_first = all_.updates == 0;
    const detail::Seconds time =
        step.times.total() - (is_first ? step.times.outside : detail::Seconds{});
    all_.add(step.report, time);
    recent_.add(step.report, time);
    if (!step.report.updated) return;

    const bool is_last = step.steps == options_.total_steps;
    if (!is_first && !is_last && !is_due(step.steps)) return;
    if (!line_) line_ = {options_.log, [](std::ostream* out) { *out << '\n' << std::flush; }};
    *line_ << (in_place_ ? "\r" + describe(step.steps) + "\x1b[K" : describe(step.steps));
    if (!in_place_ || is_last) line_.reset();
    options_.log->flush();
    recent_ = {};
  }

 private:
  struct Stretch {
    detail::Seconds time{};
    std::int64_t updates = 0;
    double count = 0;
    double loss = 0;  // Summed.

    void add(const StepReport& report, detail::Seconds took) {
      time += took;
      if (!report.updated) return;
      ++updates;
      count += report.count;
      loss += report.loss * report.count;
    }
  };

  static bool is_terminal(const std::ostream* out) {
    return (out == &std::cout && ::isatty(STDOUT_FILENO) == 1) ||
           (out == &std::cerr && ::isatty(STDERR_FILENO) == 1);
  }

  [[nodiscard]] bool is_due(std::int64_t steps) const {
    if (in_place_) return recent_.time >= std::chrono::milliseconds{250};
    const std::int64_t total = options_.total_steps;
    return recent_.time >= std::chrono::seconds{total > 0 ? 30 : 10} ||
           (total > 0 && steps % std::max<std::int64_t>(1, total / 20) == 0);
  }

  [[nodiscard]] std::string describe(std::int64_t steps) const {
    using detail::concat;
    using detail::Decimals;
    const std::int64_t total = options_.total_steps;
    const double seconds = std::max(all_.time.count(), 1e-9);
    const double speed = all_.count / seconds;
    std::string line = concat("step ", steps, total > 0 ? concat("/", total) : "", "  loss ",
                              Decimals{recent_.loss / recent_.count, 4}, "  ",
                              Decimals{speed, speed < 10 ? 2 : 0}, " ", options_.unit, "/s");
    if (steps > total) return line;
    const std::int64_t left = std::llround(seconds / static_cast<double>(all_.updates) *
                                           static_cast<double>(total - steps));
    return concat(line, "  ", left / 60, left % 60 < 10 ? ":0" : ":", left % 60, " left");
  }

  ProgressOptions options_;
  bool in_place_;
  std::shared_ptr<std::ostream> line_;  // Letting go ends the line, also if the run stops early.
  Stretch all_;                         // Since this process began to train.
  Stretch recent_;                      // Since the last line.
};

}  // namespace ddp
