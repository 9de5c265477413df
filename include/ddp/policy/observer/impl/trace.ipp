#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/output_file.hpp"
#include "ddp/policy/observer/trace.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

/// Collective. Returns what to add to this rank's clock to get rank 0's, to within a message's
/// round trip. It returns 0 if the measurements allow that, as they do on rank 0's machine.
inline Clock::duration offset_to_first_rank(World& world) {
  const auto now = [] { return Clock::now().time_since_epoch(); };
  Clock::duration least = Clock::duration::min();
  Clock::duration most = Clock::duration::max();
  for (int round = 0; round < 8; ++round) {
    // Rank 0 reads its clock after this rank enters the barrier, and before the broadcast ends.
    const Clock::duration before = now();
    world.barrier();
    const Clock::duration theirs{world.broadcast(now().count())};
    least = std::max(least, theirs - now());
    most = std::min(most, theirs - before);
  }
  const bool may_be_the_same = least.count() <= 0 && most.count() >= 0;
  return may_be_the_same ? Clock::duration{} : least + (most - least) / 2;
}

/// Formats one rank's entries in Chrome's Trace Event Format, each with a leading comma. A rank
/// appears as a process, with one thread for compute and one for communication.
class TraceEvents {
 public:
  static constexpr std::string_view opening =
      R"({"displayTimeUnit":"ms","traceEvents":[)"
      "\n"
      R"({"ph":"M","name":"process_sort_index","pid":1,"args":{"sort_index":0}})";
  static constexpr std::string_view closing = "\n]}\n";

  /// `origin` is the trace's time 0 on this rank's clock. Perfetto reserves the process number 0.
  TraceEvents(int rank, Clock::time_point origin) : process_{rank + 1}, origin_{origin} {}

  [[nodiscard]] std::string names(std::string_view rank) const {
    return name("process_name", false, rank) + name("thread_name", false, "compute") +
           name("thread_name", true, "communication");
  }

  [[nodiscard]] std::string slice(const StepEvent& event, std::int64_t step) const {
    constexpr std::array kinds{"compute",      "waiting", "update",   "reduce", "gather",
                               "tensor group", "forward", "backward", "weights"};
    const bool is_bucket =
        event.kind == StepEvent::Kind::reduce || event.kind == StepEvent::Kind::gather;
    const bool is_pass = event.kind >= StepEvent::Kind::forward;
    const std::string title = concat(kinds.at(static_cast<std::size_t>(event.kind)),
                                     is_bucket ? concat(" bucket ", event.bucket) : "",
                                     is_pass ? concat(" ", event.micro_batch) : "");
    return concat(
        start("X", title, is_bucket), R"(,"ts":)", microseconds(event.start - origin_),
        R"(,"dur":)", microseconds(event.end - event.start), R"(,"args":{"step":)", step,
        is_bucket ? contents(event) : "",
        is_pass ? concat(R"(,"stage":)", event.stage, R"(,"micro_batch":)", event.micro_batch) : "",
        event.kind == StepEvent::Kind::exchange ? concat(R"(,"bytes":)", event.bytes) : "", "}}");
  }

 private:
  static Decimals microseconds(std::chrono::duration<double, std::micro> time) {
    return {time.count(), 3};
  }

  /// Names only a bucket's first and last tensors, since all names would make up most of the file.
  static std::string contents(const StepEvent& event) {
    return concat(R"(,"bytes":)", event.bytes, R"(,"tensors":)", event.names.size(), R"(,"first":)",
                  JsonString{as_utf8(event.names.front())}, R"(,"last":)",
                  JsonString{as_utf8(event.names.back())});
  }

  [[nodiscard]] std::string start(const char* phase, std::string_view title,
                                  bool is_communication) const {
    return concat(",\n{\"ph\":\"", phase, R"(","name":)", JsonString{title}, R"(,"pid":)", process_,
                  R"(,"tid":)", first_thread + 2 * process_ + (is_communication ? 1 : 0));
  }

  [[nodiscard]] std::string name(const char* what, bool is_communication,
                                 std::string_view text) const {
    return concat(start("M", what, is_communication), R"(,"args":{"name":)",
                  JsonString{as_utf8(text)}, "}}");
  }

  /// Thread numbers must differ from all process numbers.
  static constexpr int first_thread = 100'000;

  int process_;
  Clock::time_point origin_;
};

inline std::string name_in_trace(const FinishedStep& step) {
  std::string rank = supervisor_of(step.world).name();
  const Mesh* mesh = step.mesh;
  if (mesh == nullptr || mesh->data().size() == step.world.size()) return rank;
  return concat(rank, " (data ", mesh->data().rank(),
                mesh->tensor().size() > 1 ? concat(", tensor ", mesh->tensor().rank()) : "",
                mesh->pipeline().size() > 1 ? concat(", pipeline ", mesh->pipeline().rank()) : "",
                ")");
}

/// Collective. Returns the earliest start of this step on any rank, on this rank's clock.
inline Clock::time_point find_trace_origin(const FinishedStep& step) {
  Clock::time_point first = Clock::now();
  for (const StepEvent& event : step.events) first = std::min(first, event.start);
  const Clock::duration offset = offset_to_first_rank(step.world);
  const auto earliest = -step.world.max(-(first + offset).time_since_epoch().count());
  return Clock::time_point{Clock::duration{earliest}} - offset;
}

}  // namespace detail

DDP_DECL Trace::Trace(const World& world, const std::string& file, const TraceOptions& options)
    : options_{options} {
  detail::require_at_least(0, options.skip, "a trace", "skip");
  detail::require_at_least(1, options.steps, "a trace", "steps");
  if (world.rank() != 0) return;
  file_ = detail::open_output(file, detail::OutputFile::Mode::truncate, R"({"displayTimeUnit")");
  file_->add(detail::TraceEvents::opening, detail::TraceEvents::closing);
}

DDP_DECL void Trace::after_step(const FinishedStep& step) {
  const bool records = is_recording();
  ++seen_;
  if (!records) return;

  const bool is_first = !origin_;
  if (is_first) origin_ = detail::find_trace_origin(step);
  const detail::TraceEvents events{step.world.rank(), *origin_};
  std::string entries = is_first ? events.names(detail::name_in_trace(step)) : "";
  // A pipeline's closures would cover the gaps between its passes, which are what a reader wants.
  const bool has_passes = step.mesh != nullptr && step.mesh->stages() > 1;
  for (const StepEvent& event : step.events) {
    if (!has_passes || event.kind != StepEvent::Kind::compute)
      entries += events.slice(event, step.steps);
  }

  // Rank 0 collects the other ranks' entries, and sends nothing back.
  detail::control_plane_of(step.world)
      .combine(
          {.name = "Trace"},
          step.world.rank() == 0 ? std::span<const std::byte>{} : std::as_bytes(std::span{entries}),
          [&](detail::Bytes& /*answer*/, int /*rank*/, std::span<const std::byte> part) {
            entries += detail::decode<std::string>(part);
          });
  if (file_) file_->add(entries, detail::TraceEvents::closing);
}

}  // namespace ddp
