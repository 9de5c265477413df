#pragma once

#include <iostream>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/notice.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/local_job.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

namespace detail {

inline int run_processes(const LaunchOptions& options, FunctionRef<int(World&)> body) {
  validate(options);
  Notice notice;
  for (int restarts = 0;; ++restarts) {
    LocalJob job{options, restarts, notice, body};
    const int status = job.finish();
    if (job.notice() != 0 && status != 0) Notice::act_as_before(job.notice());
    if (status == 0 || job.notice() != 0 || restarts == options.max_restarts) return status;
    std::cerr << concat("ddp: restarting the job (", restarts + 1, " of ", options.max_restarts,
                        ")\n");
  }
}

}  // namespace detail

/// Forks `options.ranks` processes and runs `function(world)` in each. Call it before starting
/// threads. No rank outlives this call or the calling process. SIGTERM and SIGUSR1 are passed on to
/// the ranks, and end the calling process only if the ranks do not then succeed.
///
/// Returns an exit status for `main`: 0 if every rank succeeded. Otherwise it prints the first
/// failure to standard error. It throws only if the job cannot start.
template <RankFunction Function>
int launch(const LaunchOptions& options, Function function) {
  return detail::run_processes(
      options, [&](World& world) { return detail::exit_status_of(function, world); });
}

template <detail::Integer Ranks, RankFunction Function>
int launch(Ranks ranks, Function function) {
  return launch({.ranks = ranks}, std::move(function));
}

/// Whether this process has caught SIGTERM or SIGUSR1, in `launch` or for a `Checkpoints`. A job
/// that stops cleanly on one succeeds, so ask this before going on to other work.
inline bool was_given_notice() { return detail::Notice::has_ever_come(); }

}  // namespace ddp
