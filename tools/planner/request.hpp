#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <ddp/scaling/hardware.hpp>
#include <ddp/scaling/job.hpp>

#include "examples/common/program.hpp"

namespace planner {

/// What the command line asks for.
struct Request {
  ddp::scaling::Job job;
  ddp::scaling::Cluster cluster;
  std::int64_t ranks = 1;
  /// If no stage is chosen, each number of ranks gets the lowest stage that fits.
  bool is_stage_chosen = false;
  bool measures = false;
  bool as_json = false;
  /// The path is empty if no chart is wanted.
  std::string svg;
  /// If the planner is to propose the mesh, this has the tokens of a step on all ranks.
  std::optional<double> batch;
};

/// Returns nothing if the user only asked for help. Throws a one-line `UsageError` for bad flags.
std::optional<Request> parse_request(common::Arguments arguments);

/// Overwrites the network figures in `request` with those that the flags give.
void override_network(common::Arguments arguments, Request& request);

}  // namespace planner
