#pragma once

#include <algorithm>
#include <cstdint>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/error.hpp"
#include "ddp/step/loss.hpp"

namespace ddp::detail {

/// The books of a trainer: whether a step is open, and the steps before it.
class Tally {
 public:
  static constexpr int max_non_finite_steps = 100;
  static constexpr int max_empty_steps = 1000;

  void add(const Loss& loss) {
    if (!is_non_negative(loss.count)) {
      throw_error("a loss's count must be finite and at least 0, not ", double{loss.count});
    }
    ++closures_;
  }

  /// Whether the gradients hold micro-batches that no step has applied yet.
  [[nodiscard]] bool is_open() const { return closures_ > 0; }
  /// How many this rank has run in the open step.
  [[nodiscard]] std::int64_t closures() const { return closures_; }
  /// Each step that is not finite raises it by one, and each update lowers it.
  [[nodiscard]] int non_finite_steps() const { return non_finite_steps_; }
  [[nodiscard]] std::int64_t updates() const { return updates_; }

  void visit_state(auto&& visit) {
    visit("steps", updates_);
    visit("non_finite_steps", non_finite_steps_);
  }

  /// Ends the step. All ranks have the same decision, so all throw if one does.
  void close(const Decision& decision) {
    closures_ = 0;
    if (decision.update) {
      ++updates_;
      non_finite_steps_ = std::max(0, non_finite_steps_ - 1);
      empty_steps_ = 0;
    } else if (!is_finite(decision.grad_norm)) {
      if (++non_finite_steps_ < max_non_finite_steps) return;
      throw_error("the gradient has been non-finite in ", non_finite_steps_,
                  " more of the recent steps than it has been finite, by update ", updates_,
                  "; lower the learning rate, or check the data");
    } else if (++empty_steps_ >= max_empty_steps) {
      throw_error(empty_steps_,
                  " steps in a row have had a count of 0; a closure must return the "
                  "number of its samples, and a loop must end when report.count is 0");
    }
  }

 private:
  std::int64_t closures_ = 0;
  int empty_steps_ = 0;
  std::int64_t updates_ = 0;
  int non_finite_steps_ = 0;
};

}  // namespace ddp::detail
