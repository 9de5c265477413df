#pragma once

#include <cstdint>
#include <vector>

#include "ddp/policy/observer/concept.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/world/world.hpp"

namespace test {

/// A made-up step of a model without parameters, to show to an observer.
inline ddp::FinishedStep finished_step(ddp::World& world, std::int64_t steps,
                                       const ddp::StepReport& report,
                                       const ddp::StepTimes& times = {}) {
  static constexpr auto no_checksums = [] { return std::vector<ddp::TensorChecksum>{}; };
  static constexpr auto call_at_once = [](auto function) { function(); };
  ddp::FinishedStep step = ddp::detail::finished_step(world, {no_checksums, call_at_once});
  step.steps = steps;
  step.report = report;
  step.times = times;
  return step;
}

}  // namespace test
