#pragma once

#include <string>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/divergence.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

/// Compares the checksums of all the ranks' parameters, and ends the job if they differ. Without
/// it, a trainer compares a part of them in each step, and all of them within 128 steps.
struct ReplicaCheck {
  using Role = role::Observer;

  /// In updates.
  Count every_steps = 100;

  void after_step(const FinishedStep& step) const {
    detail::require_at_least(1, every_steps, "a replica check", "every_steps");
    if (!step.report.updated || step.steps % every_steps != 0) return;
    const std::string fault = detail::describe_divergence(step.world, step.checksums(), step.steps);
    if (!fault.empty()) throw detail::CommonError{fault};
  }
};

}  // namespace ddp
