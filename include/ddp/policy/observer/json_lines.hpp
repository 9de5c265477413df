#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ddp/count.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/observer/output/metrics.hpp"
#include "ddp/policy/observer/output/output_file.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Rank 0 adds a JSON object for each step to a file, one on a line.
class JsonLines {
 public:
  using Role = role::Observer;

  /// Makes the file and its folders if need be, and keeps what is in it.
  JsonLines(const World& world, const std::string& file, const MetricsOptions& options = {})
      : options_{detail::checked(options)} {
    if (world.rank() != 0) return;
    detail::OutputFile& out = file_.emplace(file, detail::OutputFile::Start::at_its_end, "{");
    // A run that was killed may have left half a line.
    if (out.size() > 0 && detail::File::for_reading(file).read_text(out.size() - 1, 1) != "\n")
      out.add("\n");
  }

  void after_step(const FinishedStep& step) {
    if (!file_ || step.steps % options_.every_steps != 0) return;
    std::string line = detail::concat(R"({"step":)", step.steps, R"(,"updated":)",
                                      step.report.updated ? "true" : "false");
    for (const detail::Metric& metric : detail::metrics_of(step)) line += member(metric);
    file_->add(line + "}\n");
  }

  /// Adds a line with a number of the program's own. Only rank 0's call counts.
  void log(Count step, std::string_view name, double value) {
    if (name == "step") detail::throw_error("a metric cannot be named 'step'");
    if (file_) file_->add(detail::concat(R"({"step":)", step, member({name, value}), "}\n"));
  }

 private:
  static std::string member(const detail::Metric& metric) {
    return detail::concat(",", detail::JsonString{detail::as_utf8(metric.name)}, ":",
                          detail::JsonNumber{metric.value});
  }

  MetricsOptions options_;
  std::optional<detail::OutputFile> file_;
};

}  // namespace ddp
