#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// The options of `Trace`.
struct TraceOptions {
  /// The trace skips this process's first `skip` steps, and then records `steps` steps.
  Count skip = 0;
  Count steps = 20;
};

/// An observer that records a timeline for Perfetto, with every rank's closures, buckets and
/// updates. Rank 0 writes the file, which is valid after each step. All ranks must have it.
class Trace {
 public:
  using Role = role::Observer;

  /// Creates the file's folders if need be. Throws if the file holds anything but an earlier trace.
  DDP_DECL Trace(const World& world, const std::string& file, const TraceOptions& options = {});

  /// Asks for the events of each step that will be recorded.
  [[nodiscard]] StepNeeds needs(std::int64_t /*steps*/) const { return {.events = is_recording()}; }

  /// Collective. Sends the events of a recorded step to rank 0, which writes them.
  DDP_DECL void after_step(const FinishedStep& step);

 private:
  [[nodiscard]] bool is_recording() const {
    return seen_ >= options_.skip && seen_ - options_.skip < options_.steps;
  }

  TraceOptions options_;
  std::int64_t seen_ = 0;
  detail::OutputFilePointer file_{nullptr, nullptr};
  std::optional<std::chrono::steady_clock::time_point> origin_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/observer/impl/trace.ipp"
#endif
