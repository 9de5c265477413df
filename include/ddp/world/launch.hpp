#pragma once

#include "ddp/world/rank_function.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

// These are two functions so that a header-only `launch(4, ...)` compiles no code for elastic jobs.
DDP_DECL int run_fixed_job(const LaunchOptions& options, RankBody body);
DDP_DECL int run_elastic_job(const LaunchOptions& options, RankBody body);

}  // namespace detail

/// Forks `options.ranks` processes and runs `function(world)` in each. Call it before starting
/// threads. No rank outlives this call or the calling process. SIGTERM and SIGUSR1 are passed on to
/// the ranks, and end the calling process only if the ranks do not then succeed.
///
/// Under torchrun, mpirun or srun, or with RANK and WORLD_SIZE set, this process joins that job as
/// one rank, and restarts are left to that launcher. Rank 0 returns last. If the launcher has
/// started only one process, that process forks the ranks as usual.
///
/// With `options.min_ranks`, it calls `function` again, with a new world, whenever ranks are lost
/// or join, until `function` has returned on all the ranks of one world.
///
/// Returns an exit status for `main`: 0 if every rank succeeded. Otherwise it prints the first
/// failure to standard error. It throws only if the job cannot start.
template <detail::RankFunction Function>
[[nodiscard]] int launch(const LaunchOptions& options, Function function) {
  const auto body = [&](World& world) { return detail::exit_status_of(function, world); };
  return options.min_ranks > 0 ? detail::run_elastic_job(options, body)
                               : detail::run_fixed_job(options, body);
}

/// Launches `ranks` ranks with the default options.
template <detail::Integer Ranks, detail::RankFunction Function>
[[nodiscard]] int launch(Ranks ranks, Function function) {
  return detail::run_fixed_job(
      {.ranks = ranks}, [&](World& world) { return detail::exit_status_of(function, world); });
}

/// Returns whether this process has caught SIGTERM or SIGUSR1, in `launch` or for a `Checkpoints`.
/// A job that stops cleanly on such a signal succeeds, so ask this before going on to other work.
[[nodiscard]] DDP_DECL bool was_given_notice();

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/launch.ipp"
#endif
