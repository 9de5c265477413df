#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// An observer with which rank 0 writes the metrics of each update to a TensorBoard event file.
class TensorBoard {
 public:
  using Role = role::Observer;

  /// Creates a new event file in the run's `directory`.
  DDP_DECL TensorBoard(const World& world, const std::string& directory,
                       const MetricsOptions& options = {});

  /// Writes the step's metrics after every `every_steps` updates.
  DDP_DECL void after_step(const FinishedStep& step);

  /// Asks for each tensor's norm in the steps that it writes, if the options say so.
  [[nodiscard]] StepNeeds needs(std::int64_t steps) const {
    return {.gradient_norms = options_.gradient_norms && (steps + 1) % options_.every_steps == 0};
  }

  /// Writes a metric of the program's own. It does nothing on ranks other than 0.
  DDP_DECL void log(Count step, std::string_view name, double value);

 private:
  MetricsOptions options_;
  detail::OutputFilePointer file_{nullptr, nullptr};
  bool has_begun_ = false;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/observer/impl/metrics.ipp"
#endif
