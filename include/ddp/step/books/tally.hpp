#pragma once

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

  void add(const Loss& loss) {
    if (!is_non_negative(loss.count)) {
      throw_error("a loss's count must be finite and at least 0, not ", double{loss.count});
    }
    is_open_ = true;
  }

  /// Whether the gradients hold micro-batches that no step has applied yet.
  [[nodiscard]] bool is_open() const { return is_open_; }
  [[nodiscard]] std::int64_t updates() const { return updates_; }

  void visit_state(auto&& visit) {
    visit("steps", updates_);
    visit("non_finite_steps", non_finite_steps_);
  }

  /// Ends the step. All ranks have the same decision, so all throw if one does.
  void close(const Decision& decision) {
    is_open_ = false;
    if (decision.update) {
      ++updates_;
      non_finite_steps_ = 0;
    } else if (!is_finite(decision.grad_norm) && ++non_finite_steps_ >= max_non_finite_steps) {
      throw_error("the gradient has been non-finite for ", non_finite_steps_,
                  " steps in a row, since update ", updates_);
    }
  }

 private:
  bool is_open_ = false;
  std::int64_t updates_ = 0;
  int non_finite_steps_ = 0;
};

}  // namespace ddp::detail
