#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/observer/output/output_file.hpp"
#include "ddp/policy/observer/output/trace_events.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/clock_offset.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

struct TraceOptions {
  /// How many of this process's steps to let pass, and how many to record after them.
  Count skip = 0;
  Count steps = 20;
};

/// A timeline of some steps for Perfetto, with every rank's closures, buckets and updates. Rank 0
/// writes it, and the file is whole after each step. All ranks must have it.
class Trace {
 public:
  using Role = role::Observer;

  /// Replaces an earlier trace but no other file, and makes its folders if need be.
  Trace(const World& world, const std::string& file, const TraceOptions& options = {})
      : options_{options} {
    detail::require_at_least(0, options.skip, "a trace", "skip");
    detail::require_at_least(1, options.steps, "a trace", "steps");
    if (world.rank() != 0) return;
    file_.emplace(file, detail::OutputFile::Start::empty, R"({"displayTimeUnit")")
        .add(detail::TraceEvents::opening, detail::TraceEvents::closing);
  }

  [[nodiscard]] StepNeeds needs(std::int64_t /*steps*/) const { return {.events = is_recording()}; }

  void after_step(const FinishedStep& step) {
    if (is_recording()) write(step.world, entries_of(step));
    ++seen_;
  }

 private:
  [[nodiscard]] bool is_recording() const {
    return seen_ >= options_.skip && seen_ - options_.skip < options_.steps;
  }

  /// Collective. The earliest start of this step on any rank, on this rank's clock.
  static detail::Clock::time_point find_origin(const FinishedStep& step) {
    detail::Clock::time_point first = detail::Clock::now();
    for (const StepEvent& event : step.events) first = std::min(first, event.start);
    const detail::Clock::duration offset = detail::offset_to_first_rank(step.world);
    const auto earliest = -step.world.max(-(first + offset).time_since_epoch().count());
    return detail::Clock::time_point{detail::Clock::duration{earliest}} - offset;
  }

  std::string entries_of(const FinishedStep& step) {
    std::string entries;
    if (!events_) {
      entries = events_.emplace(step.world.rank(), find_origin(step))
                    .names(detail::supervisor_of(step.world).name());
    }
    for (const StepEvent& event : step.events) entries += events_->slice(event, step.steps);
    return entries;
  }

  /// The entries go to rank 0, and no further.
  void write(World& world, std::string entries) {
    detail::control_plane_of(world).combine(
        {.name = "Trace"},
        world.rank() == 0 ? std::span<const std::byte>{} : std::as_bytes(std::span{entries}),
        [&](detail::Bytes& /*answer*/, int /*rank*/, std::span<const std::byte> part) {
          entries += detail::decode<std::string>(part);
        });
    if (file_) file_->add(entries, detail::TraceEvents::closing);
  }

  TraceOptions options_;
  std::int64_t seen_ = 0;
  std::optional<detail::OutputFile> file_;
  std::optional<detail::TraceEvents> events_;
};

}  // namespace ddp
