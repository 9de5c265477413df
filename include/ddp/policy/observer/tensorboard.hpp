#pragma once

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/observer/output/event_record.hpp"
#include "ddp/policy/observer/output/metrics.hpp"
#include "ddp/policy/observer/output/output_file.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Rank 0 writes the metrics of each update to a new event file in a run's directory.
class TensorBoard {
 public:
  using Role = role::Observer;

  TensorBoard(const World& world, const std::string& directory, const MetricsOptions& options = {})
      : options_{detail::checked(options)} {
    if (world.rank() != 0) return;
    detail::require_path(directory);
    file_.emplace(new_file_in(directory), detail::OutputFile::Start::empty).add(at(0).version());
  }

  void after_step(const FinishedStep& step) {
    if (!file_ || !step.report.updated) return;
    // A resumed run makes again the steps that followed its checkpoint. A new run says so too,
    // since one of TensorBoard's readers passes over the first such mark.
    if (!std::exchange(has_begun_, true)) file_->add(at(step.steps).restart());
    if (step.steps % options_.every_steps == 0)
      file_->add(at(step.steps).scalars(detail::metrics_of(step)));
  }

  /// Adds a number of the program's own. Only rank 0's call counts.
  void log(Count step, std::string_view name, double value) {
    if (file_) file_->add(at(step).scalars(std::array{detail::Metric{name, value}}));
  }

 private:
  static auto since_1970() { return std::chrono::system_clock::now().time_since_epoch(); }

  static detail::EventRecords at(std::int64_t step) {
    return {detail::Seconds{since_1970()}.count(), step};
  }

  /// TensorBoard reads a directory's files in the order of their names.
  static std::string new_file_in(const std::string& directory) {
    const detail::Decimals time{detail::Seconds{since_1970()}.count(), 6};
    return detail::path_in(directory,
                           detail::concat("events.out.tfevents.", time, ".", ::getpid()));
  }

  MetricsOptions options_;
  std::optional<detail::OutputFile> file_;
  bool has_begun_ = false;
};

}  // namespace ddp
