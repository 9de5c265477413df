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
  /// If not, each number of ranks gets the lowest stage that fits.
  bool is_stage_chosen = false;
  bool measures = false;
  bool as_json = false;
  /// Empty for none.
  std::string svg;
};

/// Empty if the user only asked for help. Throws a `UsageError` of one line.
std::optional<Request> parse_request(common::Arguments arguments);

/// Puts the figures that the flags give for the network into `request`, over any that are there.
void override_network(common::Arguments arguments, Request& request);

}  // namespace planner
