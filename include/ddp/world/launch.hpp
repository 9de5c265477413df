#pragma once

#include <cstdlib>
#include <optional>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/exit_deadline.hpp"
#include "ddp/world/cluster/join.hpp"
#include "ddp/world/elastic/cluster_member.hpp"
#include "ddp/world/elastic/local_elastic_job.hpp"
#include "ddp/world/local_job.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/open_outputs.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

namespace detail {

/// Runs as one rank of the job that the environment describes, if it describes one.
inline std::optional<int> run_as_one_rank(const LaunchOptions& options,
                                          FunctionRef<int(World&)> body) {
  try {
    std::optional<Membership> member =
        join_from_environment(options.ranks, start_timeout_of(options));
    if (!member) return std::nullopt;
    if (member->topology.hosts.size() == 1) keep_nccl_on_loopback();
    RankRecord record{};
    World world = make_world(std::move(*member), options);
    Supervisor& supervisor = supervisor_of(world);
    const ExitDeadline deadline{supervisor.abort_state(), options.timeout + options.grace};
    run_rank_as_process(world, body, record);
    if (world.rank() == 0) {
      const SignalsBlocked until_the_end;  // Dying of a notice would cut the others' saves short.
      supervisor.outlast_peers();
    }
    return announce_end(record.status, record.failure.data());
  } catch (const Error& error) {
    return announce_end(EXIT_FAILURE, error.what());
  }
}

template <OneOf<LocalJob, LocalElasticJob> Job>
int run_forked(const LaunchOptions& options, FunctionRef<int(World&)> body) {
  const OpenOutputs outputs;
  StopSignal notice;
  for (int restarts = 0;; ++restarts) {
    Job job{options, restarts, notice, body};
    const int status = job.finish();
    if (status == 0) outputs.warn_of_unflushed();
    if (job.notice() != 0 && status != 0) StopSignal::act_as_before(job.notice());
    if (status == 0 || job.notice() != 0 || restarts == options.max_restarts) return status;
    tell(concat("restarting the job (", restarts + 1, " of ", options.max_restarts, ")"));
  }
}

inline int run_fixed_job(const LaunchOptions& options, FunctionRef<int(World&)> body) {
  validate(options);
  if (const std::optional<int> status = run_as_one_rank(options, body)) return *status;
  return run_forked<LocalJob>(options, body);
}

inline int run_elastic_job(const LaunchOptions& options, FunctionRef<int(World&)> body) {
  validate(options);
  if (const std::optional<int> status = serve_in_cluster(options, body)) return *status;
  if (options.min_ranks > options.ranks)
    throw_error("cannot launch ", options.ranks, " ranks with 'min_ranks' ", options.min_ranks);
  return run_forked<LocalElasticJob>(options, body);
}

}  // namespace detail

/// Forks `options.ranks` processes and runs `function(world)` in each. Call it before starting
/// threads. No rank outlives this call or the calling process. SIGTERM and SIGUSR1 are passed on to
/// the ranks, and end the calling process only if the ranks do not then succeed.
///
/// Under torchrun, mpirun or srun, or with RANK and WORLD_SIZE set, this process joins that job as
/// one rank, and restarts are the launcher's business. Rank 0 returns last. If the launcher has
/// started only one process, that forks the ranks as usual.
///
/// With `options.min_ranks`, it calls `function` again, with a new world, whenever ranks are lost
/// or join, until it has returned on all the ranks of one world.
///
/// Returns an exit status for `main`: 0 if every rank succeeded. Otherwise it prints the first
/// failure to standard error. It throws only if the job cannot start.
template <detail::RankFunction Function>
[[nodiscard]] int launch(const LaunchOptions& options, Function function) {
  const auto body = [&](World& world) { return detail::exit_status_of(function, world); };
  return options.min_ranks > 0 ? detail::run_elastic_job(options, body)
                               : detail::run_fixed_job(options, body);
}

template <detail::Integer Ranks, detail::RankFunction Function>
[[nodiscard]] int launch(Ranks ranks, Function function) {
  return detail::run_fixed_job(
      {.ranks = ranks}, [&](World& world) { return detail::exit_status_of(function, world); });
}

/// Whether this process has caught SIGTERM or SIGUSR1, in `launch` or for a `Checkpoints`. A job
/// that stops cleanly on one succeeds, so ask this before going on to other work.
[[nodiscard]] inline bool was_given_notice() { return detail::StopSignal::has_ever_come(); }

}  // namespace ddp
