#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ddp/scaling/job.hpp>
#include <ddp/scaling/propose.hpp>
#include <ddp/scaling/step_time.hpp>

#include "tools/planner/request.hpp"

namespace planner {

/// The job on one number of ranks.
struct Point {
  std::int64_t ranks = 1;
  ddp::scaling::Stage stage{};
  double state_bytes = 0;
  bool fits = false;
  ddp::scaling::Prediction prediction{};
  double tokens_per_second = 0;
};

struct Plan {
  explicit Plan(Request asked);

  /// If there is a proposal, the request has its job.
  Request request;
  std::optional<ddp::scaling::Proposal> proposal;
  /// These are the bytes of state at each stage that the job can use, for the requested ranks.
  std::vector<std::pair<ddp::scaling::Stage, double>> state_bytes;
  /// These are the bytes on each rank of the pipeline. They need the job's layers and width.
  std::vector<double> activation_bytes;
  std::optional<ddp::scaling::Stage> lowest_stage;
  /// The curve has a point at each doubling from one replica up to 4,096 ranks, and at the
  /// requested number.
  std::vector<Point> curve;
};

std::string_view name_of(ddp::scaling::Stage stage);

std::string as_text(const Plan& plan);
std::string as_json(const Plan& plan);
std::string as_svg(const Plan& plan);

}  // namespace planner
