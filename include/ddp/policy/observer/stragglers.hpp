#pragma once

#include <chrono>
#include <cstdint>
#include <iostream>
#include <optional>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// The options of `Stragglers`.
struct StragglerOptions {
  /// How many steps each report covers. It must be at least 10.
  Count window = 25;
  /// The fraction by which a rank's busy time must exceed the median of the other ranks.
  double tolerance = 0.1;
  /// Where rank 0 writes a line when the finding changes. It may be null.
  std::ostream* log = &std::cerr;
};

/// A rank that the others wait for.
struct Straggler {
  enum class Cause : std::uint8_t { outside, compute, update };

  int rank = 0;
  /// The part of `StepTimes` in which it loses most.
  Cause cause = Cause::compute;
  /// The time that it adds to a step, judged by the upper quartile of its times.
  std::chrono::duration<double> delay{};
  /// It is set if all ranks that hold this stage of a pipeline are slow in the step, so that the
  /// stage is too heavy. If they hold several, it is the first.
  std::optional<int> stage{};
};

/// The result for one window of steps. It is the same on every rank.
struct StragglerReport {
  /// Each rank's mean step. This is empty until the first window is over.
  std::vector<StepTimes> ranks{};
  /// The slowest rank, if it delays the others.
  std::optional<Straggler> straggler{};
};

/// An observer that names the rank for which the others wait. A step takes equally long on all
/// ranks, so it compares the time that they spend not waiting. It costs one small gather a window.
class Stragglers {
 public:
  using Role = role::Observer;

  /// Uses the default options.
  Stragglers() : Stragglers{StragglerOptions{}} {}

  /// Makes an observer that compares the ranks once in every `options.window` steps.
  DDP_DECL explicit Stragglers(const StragglerOptions& options);

  /// Collective. Records the step's times, and updates the report when the window is full.
  DDP_DECL void after_step(const FinishedStep& step);

  /// Returns the report for the last full window.
  [[nodiscard]] const StragglerReport& report() const { return report_; }

 private:
  DDP_DECL void announce(const std::optional<Straggler>& before, const FinishedStep& step) const;

  StragglerOptions options_;
  std::vector<StepTimes> window_;
  StragglerReport report_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/observer/impl/stragglers.ipp"
#endif
