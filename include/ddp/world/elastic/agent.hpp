#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/child_process.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/elastic/generation.hpp"
#include "ddp/world/elastic/join.hpp"
#include "ddp/world/elastic/membership_service.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/launcher.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"

namespace ddp::detail {

/// Runs one process of an elastic job. It calls the rank's function once in each generation, until
/// the function returns on all ranks of one generation.
class ElasticAgent {
 public:
  struct Result {
    MemberExit exit = MemberExit::none;
    JobResult job{};
  };

  /// `endpoint` must outlive this object.
  ElasticAgent(const LaunchOptions& options, const MembershipOptions& membership_options,
               const JoinEndpoint& endpoint, RankBody body)
      : options_{options},
        membership_options_{membership_options},
        endpoint_{&endpoint},
        body_{body} {
    allow_more_open_files(3 * (max_members + Acceptor::max_pending));
  }

  /// Takes part in the job until it ends or this member is evicted.
  Result run(JoinState state) {
    ElasticContext elastic;
    elastic.snapshots.front().steps_reached = state.steps;
    if (state.self.id.joined_at == 0) elastic.job_id = state.self.id.nonce;
    MembershipService membership{state, *endpoint_, membership_options_, elastic};
    elastic.fail_job = [&](std::string_view reason) { membership.end(MemberExit::failed, reason); };
    const ExitDeadline deadline{membership.failure(), options_.timeout + options_.grace};
    while (const std::optional<Generation> generation = membership.next_generation()) {
      has_run_ = true;
      try {
        Membership member =
            GenerationRendezvous{*generation, endpoint_->credentials.key, options_.busy_timeout}
                .run(state.rendezvous_listener);
        member.restarts = state.restarts;
        member.elastic = &elastic;
        World world = make_world(std::move(member), options_);
        run_generation(world, *generation, membership);
      } catch (...) {
        if (!is_regrouping(*generation))
          fail(membership, *generation,
               describe_current_exception(concat("rank ", generation->rank)));
      }
    }
    if (membership.exit() == MemberExit::finished) return {MemberExit::finished};
    return {membership.exit(),
            {status_ != 0 ? status_ : EXIT_FAILURE, membership.failure().reason()}};
  }

  /// Joins a running job and runs. It tries again if its contact is lost during the join.
  Result join(const Member& self, const std::optional<SocketAddress>& chosen) {
    for (const Stopwatch watch;;) {
      Result result = run(request_join(*endpoint_, self, chosen, membership_options_.timeout));
      if (result.exit != MemberExit::evicted || has_run_ ||
          watch.elapsed() > 2 * membership_options_.timeout)
        return result;
    }
  }

 private:
  /// Reports a failure before the world ends, or else the peers would blame this rank's exit.
  void run_generation(World& world, const Generation& generation, MembershipService& membership) {
    Supervisor& supervisor = supervisor_of(world);
    try {
      begin(world, generation);
      status_ = body_(world);
      if (status_ != 0) throw CommonError{describe_exit_status(world.rank(), status_)};
      flush_output();  // Once any rank has finished, the launcher may end this one.
      control_plane_of(world).barrier(exit_call);
      membership.end(MemberExit::finished);
    } catch (...) {
      if (is_regrouping(generation)) return;
      const std::string reason = describe_current_exception(supervisor.name());
      supervisor.report(reason);
      fail(membership, generation, reason);
    }
  }

  /// Collective. Agrees on the job's id, and gives each joiner its machine's lowest free slot.
  static void begin(World& world, const Generation& generation) {
    ElasticContext& elastic = *supervisor_of(world).elastic();
    elastic.snapshotters_made = 0;
    elastic.job_id = world.max(elastic.job_id);
    const Topology& topology = supervisor_of(world).topology();
    const std::vector<int> held = world.all_gather(elastic.local_slot);
    std::vector<int> taken;
    for (int rank = 0; const int slot : held) {
      if (topology.machine_of(rank++) == topology.machine_of(world.rank())) taken.push_back(slot);
    }
    int free = 0;
    for (int& slot : taken) {
      while (std::find(taken.begin(), taken.end(), free) != taken.end()) ++free;
      if (slot < 0) slot = free;
    }
    elastic.local_slot = taken[static_cast<std::size_t>(world.local_rank())];
    if (world.rank() == 0 && !generation.changes.empty()) {
      tell(concat(generation.changes, "; going on with ", world.size(),
                  world.size() == 1 ? " rank" : " ranks"));
    }
  }

  /// Returns whether the current exception is a `Regrouped` that the library has thrown.
  static bool is_regrouping(const Generation& generation) {
    try {
      throw;
    } catch (const Regrouped&) {
      return generation.abort_state->is_regrouping();
    } catch (...) {
      return false;
    }
  }

  static void fail(MembershipService& membership, const Generation& generation,
                   const std::string& reason) {
    const AbortState& abort_state = *generation.abort_state;
    membership.end(MemberExit::failed, abort_state.is_aborted() && !abort_state.is_regrouping()
                                           ? abort_state.reason()
                                           : reason);
  }

  LaunchOptions options_;
  MembershipOptions membership_options_;
  const JoinEndpoint* endpoint_;
  RankBody body_;
  int status_ = 0;
  bool has_run_ = false;
};

}  // namespace ddp::detail
