#pragma once

#include <array>
#include <string_view>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"

namespace ddp {

struct MetricsOptions {
  /// In updates.
  Count every_steps = 1;
};

namespace detail {

struct Metric {
  std::string_view name;
  double value = 0;
};

inline MetricsOptions checked(MetricsOptions options) {
  require_at_least(1, options.every_steps, "metrics", "every_steps");
  return options;
}

/// What each writer of metrics tells of a step. The times are this rank's.
inline std::array<Metric, 10> metrics_of(const FinishedStep& step) {
  return {{{"loss", step.report.loss},
           {"count", step.report.count},
           {"grad_norm", step.report.grad_norm},
           {"lr", step.report.lr},
           {"loss_scale", step.report.loss_scale},
           {"seconds/step", step.times.total().count()},
           {"seconds/outside", step.times.outside.count()},
           {"seconds/compute", step.times.compute.count()},
           {"seconds/waiting", step.times.waiting.count()},
           {"seconds/update", step.times.update.count()}}};
}

}  // namespace detail
}  // namespace ddp
