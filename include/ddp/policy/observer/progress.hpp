#pragma once

#include <chrono>
#include <cstdint>
#include <iostream>
#include <memory>
#include <optional>
#include <string>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// The options of `Progress`.
struct ProgressOptions {
  /// The step at which the run ends, or 0 if that is not known.
  Count total_steps = 0;
  /// The name of what `Loss::count` counts.
  std::string unit = "samples";
  /// Where rank 0 writes. It may be null.
  std::ostream* log = &std::cout;
  /// Whether one line is rewritten again and again. By default it is if `log` is a terminal.
  std::optional<bool> in_place{};
};

/// An observer with which rank 0 shows the step, the recent loss, the speed, a pipeline's idle
/// share, and the time left. On a terminal it rewrites one line, and elsewhere it writes about
/// twenty plain lines.
class Progress {
 public:
  using Role = role::Observer;

  /// Uses the default options.
  Progress() : Progress{ProgressOptions{}} {}

  /// Makes an observer that writes to `options.log`.
  DDP_DECL explicit Progress(ProgressOptions options);

  /// Adds the step to rank 0's totals, and writes a line if one is due.
  DDP_DECL void after_step(const FinishedStep& step);

 private:
  struct Totals {
    std::chrono::duration<double> time{};
    std::int64_t updates = 0;
    double count = 0;
    double idle_shares = 0;
    double loss = 0;  // This is weighted by the counts.
  };

  [[nodiscard]] DDP_DECL bool is_due(std::int64_t steps) const;

  [[nodiscard]] DDP_DECL std::string describe(std::int64_t steps) const;

  ProgressOptions options_;
  bool in_place_;
  std::shared_ptr<std::ostream> line_;  // Its deleter ends the line, even if the run stops early.
  Totals all_;                          // These cover all steps of this process.
  Totals recent_;                       // These cover the steps since the last line.
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/observer/impl/progress.ipp"
#endif
