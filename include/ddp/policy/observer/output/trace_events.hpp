#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/policy/observer/step_event.hpp"

namespace ddp::detail {

/// One rank's entries in a file of Chrome's Trace Event Format, each after a comma. The rank is a
/// process, with a thread for each lane.
class TraceEvents {
 public:
  static constexpr std::string_view opening =
      R"({"displayTimeUnit":"ms","traceEvents":[)"
      "\n"
      R"({"ph":"M","name":"process_sort_index","pid":1,"args":{"sort_index":0}})";
  static constexpr std::string_view closing = "\n]}\n";

  /// `origin` is the trace's time 0, on this rank's clock. Perfetto reserves the number 0.
  TraceEvents(int rank, Clock::time_point origin) : process_{rank + 1}, origin_{origin} {}

  [[nodiscard]] std::string names(std::string_view rank) const {
    return name("process_name", false, rank) + name("thread_name", false, "compute") +
           name("thread_name", true, "communication");
  }

  [[nodiscard]] std::string slice(const StepEvent& event, std::int64_t step) const {
    constexpr std::array kinds{"compute", "waiting", "update", "reduce", "gather"};
    const bool is_bucket =
        event.kind == StepEvent::Kind::reduce || event.kind == StepEvent::Kind::gather;
    const std::string title = concat(kinds.at(static_cast<std::size_t>(event.kind)),
                                     is_bucket ? concat(" bucket ", event.bucket) : "");
    return concat(start("X", title, is_bucket), R"(,"ts":)", microseconds(event.start - origin_),
                  R"(,"dur":)", microseconds(event.end - event.start), R"(,"args":{"step":)", step,
                  is_bucket ? contents(event) : "", "}}");
  }

 private:
  static Decimals microseconds(std::chrono::duration<double, std::micro> time) {
    return {time.count(), 3};
  }

  /// All the names would make up most of the file.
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

  /// Threads share their numbers with processes.
  static constexpr int first_thread = 100'000;

  int process_;
  Clock::time_point origin_;
};

}  // namespace ddp::detail
