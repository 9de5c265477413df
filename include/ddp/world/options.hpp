#pragma once

#include <chrono>

#include "ddp/count.hpp"

namespace ddp {

/// How many ranks a job has, how long they wait for each other, and what happens after a failure.
struct LaunchOptions {
  /// The number of ranks to start, from 1 to 256.
  Count ranks = 1;
  /// How long a rank may be silent. Its heartbeats go on while it computes, so only a frozen rank
  /// reaches this limit.
  std::chrono::duration<double> timeout = std::chrono::seconds{60};
  /// How long a call waits for a rank that is alive but busy elsewhere.
  std::chrono::duration<double> busy_timeout = std::chrono::minutes{30};
  /// How long `launch` lets the other processes clean up after a failure, before it kills them.
  std::chrono::duration<double> grace = std::chrono::seconds{2};
  /// How often a job that fails is restarted, on all ranks.
  Count max_restarts = 0;
  /// If this is above 0, the job is elastic: it goes on without ranks that die or freeze, for as
  /// long as this many are left. See `Regrouped` and `LiveState`.
  Count min_ranks = 0;
  /// How many processes `launch` may fork, in all, to replace those that an elastic job loses.
  Count replacements = 0;
  /// How long the ranks of a cluster wait for each other to start. 0 means ten times `timeout`.
  std::chrono::duration<double> start_timeout{0};
};

}  // namespace ddp
