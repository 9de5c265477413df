#pragma once

#include <chrono>
#include <string_view>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"

namespace ddp {

struct LaunchOptions {
  /// How many ranks to start, from 1 to 256.
  Count ranks = 1;
  /// How long a rank may be silent. Its heartbeats go on while it computes, so this bounds only
  /// a rank that is frozen.
  std::chrono::duration<double> timeout = std::chrono::seconds{60};
  /// How long a call waits for a rank that is alive but busy elsewhere.
  std::chrono::duration<double> busy_timeout = std::chrono::minutes{30};
  /// How long `launch` lets the other processes wind up after a failure, before it kills them.
  std::chrono::duration<double> grace = std::chrono::seconds{2};
  /// How often a job that fails is started anew, on all ranks.
  Count max_restarts = 0;
  /// If above 0, the job is elastic: it goes on without ranks that die or freeze, for as long as
  /// this many are left. See `Regrouped` and `LiveState`.
  Count min_ranks = 0;
  /// How many processes `launch` may fork, in all, in place of those that an elastic job loses.
  Count replacements = 0;

  /// How long the ranks of a cluster wait for each other to start. 0 stands for ten times
  /// `timeout`.
  std::chrono::duration<double> start_timeout{0};
};

namespace detail {

inline constexpr int max_local_ranks = 256;

inline Seconds start_timeout_of(const LaunchOptions& options) {
  return options.start_timeout == Seconds::zero() ? 10 * options.timeout : options.start_timeout;
}

inline void validate(const LaunchOptions& options) {
  if (options.ranks < 1 || options.ranks > max_local_ranks) {
    throw_error("cannot launch ", options.ranks, " ranks: the number must be from 1 to ",
                max_local_ranks);
  }
  require_at_least(0, options.max_restarts, "a launch", "max_restarts");
  require_at_least(0, options.min_ranks, "a launch", "min_ranks");
  require_at_least(0, options.replacements, "a launch", "replacements");
  if (options.replacements > 0 && options.min_ranks == 0)
    throw_error("the launch option 'replacements' needs 'min_ranks'");
  const auto require_positive = [](std::string_view name, Seconds time) {
    if (is_nan(time.count()) || time <= Seconds::zero()) {
      throw_error("the launch option '", name, "' must be positive, not ", time.count(), " s");
    }
  };
  require_positive("timeout", options.timeout);
  require_positive("busy_timeout", options.busy_timeout);
  require_positive("grace", options.grace);
  require_positive("start_timeout", start_timeout_of(options));
}

}  // namespace detail
}  // namespace ddp
