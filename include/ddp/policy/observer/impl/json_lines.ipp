#pragma once

#include "ddp/detail/json.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/json_lines.hpp"
#include "ddp/policy/observer/output_file.hpp"

namespace ddp {
namespace detail {

inline std::string json_member(const Metric& metric) {
    return concat(",", JsonString{as_utf8(metric.name)}, ":",
                          JsonNumber{metric.value});
  }

}  // namespace detail

DDP_DECL JsonLines::JsonLines(const World& world, const std::string& file, const MetricsOptions& options)
      : options_{detail::checked(options)} {
    if (world.rank() != 0) return;
    file_ = detail::open_output(file, detail::OutputFile::Mode::append, "{");
    // A run that was killed may have left half a line.
    if (file_->size() > 0 && detail::File::for_reading(file).read_text(file_->size() - 1, 1) != "\n")
      file_->add("\n");
  }

DDP_DECL void JsonLines::after_step(const FinishedStep& step) {
    if (!file_ || step.steps % options_.every_steps != 0) return;
    std::string line = detail::concat(R"({"step":)", step.steps, R"(,"updated":)",
                                      step.report.updated ? "true" : "false");
    for (const detail::Metric& metric : detail::metrics_of(step)) line += detail::json_member(metric);
    file_->add(line + "}\n");
  }

DDP_DECL void JsonLines::log(Count step, std::string_view name, double value) {
    if (name == "step") detail::throw_error("a metric cannot be named 'step'");
    if (file_) file_->add(detail::concat(R"({"step":)", step, detail::json_member({name, value}), "}\n"));
  }

}  // namespace ddp
