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
#include "ddp/world/cluster/exit_deadline.hpp"
#include "ddp/world/elastic/assembly.hpp"
#include "ddp/world/elastic/crew.hpp"
#include "ddp/world/elastic/enlistment.hpp"
#include "ddp/world/elastic/generation.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One process's time in an elastic job. It runs the rank's function once in each generation, until
/// that returns on all ranks of one.
class Service {
 public:
  struct Result {
    Ending ending = Ending::none;
    int status = 0;
    std::string reason{};
  };

  /// The door must outlive it.
  Service(const LaunchOptions& options, const CrewRules& rules, const Door& door,
          FunctionRef<int(World&)> body)
      : options_{options}, rules_{rules}, door_{&door}, body_{body} {
    allow_more_open_files(3 * (max_members + Acceptor::max_pending));
  }

  /// For a founder.
  Result serve(Enlistment enlistment) {
    ElasticContext elastic;
    elastic.snapshots.front().steps_reached = enlistment.steps;
    if (enlistment.self.id.intake == 0) elastic.job_id = enlistment.self.id.nonce;
    Crew crew{enlistment, *door_, rules_, elastic};
    elastic.fail_job = [&](std::string_view reason) { crew.end(Ending::failed, reason); };
    const ExitDeadline deadline{crew.failure(), options_.timeout + options_.grace};
    while (const std::optional<Generation> generation = crew.next_generation()) {
      has_served_ = true;
      try {
        Membership member =
            Assembly{*generation, door_->credentials.key, options_.busy_timeout}.hold(
                enlistment.hub_listener);
        member.restarts = enlistment.restarts;
        member.elastic = &elastic;
        World world = make_world(std::move(member), options_);
        run(world, *generation, crew);
      } catch (...) {
        if (!is_regrouping(*generation))
          fail(crew, *generation, describe_current_exception(concat("rank ", generation->rank)));
      }
    }
    if (crew.ending() == Ending::finished) return {Ending::finished};
    return {crew.ending(), status_ != 0 ? status_ : EXIT_FAILURE, crew.failure().reason()};
  }

  /// For a newcomer: see `apply_at`. It tries again if its sponsor is lost before it is in.
  Result join(const Member& self, const std::optional<SocketAddress>& chosen) {
    for (const Stopwatch watch;;) {
      Result result = serve(apply_at(*door_, self, chosen, rules_.patience));
      if (result.ending != Ending::left_out || has_served_ || watch.elapsed() > 2 * rules_.patience)
        return result;
    }
  }

 private:
  /// The world must not end before its failure is reported, or the peers would blame its exit.
  void run(World& world, const Generation& generation, Crew& crew) {
    Supervisor& supervisor = supervisor_of(world);
    try {
      begin(world, generation);
      status_ = body_(world);
      if (status_ != 0) throw CommonError{describe_exit_status(world.rank(), status_)};
      flush_output();  // Once any rank has finished, the launcher may end this one.
      control_plane_of(world).barrier(exit_call);
      crew.end(Ending::finished);
    } catch (...) {
      if (is_regrouping(generation)) return;
      const std::string reason = describe_current_exception(supervisor.name());
      supervisor.report(reason);
      fail(crew, generation, reason);
    }
  }

  /// Collective. A newcomer takes the lowest seat that is free on its machine.
  static void begin(World& world, const Generation& generation) {
    ElasticContext& elastic = *supervisor_of(world).elastic();
    elastic.snapshotters_made = 0;
    elastic.job_id = world.max(elastic.job_id);
    const Topology& topology = supervisor_of(world).topology();
    const std::vector<int> held = world.all_gather(elastic.local_slot);
    std::vector<int> taken;
    for (int rank = 0; const int seat : held) {
      if (topology.machine_of(rank++) == topology.machine_of(world.rank())) taken.push_back(seat);
    }
    int free = 0;
    for (int& seat : taken) {
      while (std::find(taken.begin(), taken.end(), free) != taken.end()) ++free;
      if (seat < 0) seat = free;
    }
    elastic.local_slot = taken[static_cast<std::size_t>(world.local_rank())];
    if (world.rank() == 0 && !generation.news.empty()) {
      tell(concat(generation.news, "; going on with ", world.size(),
                  world.size() == 1 ? " rank" : " ranks"));
    }
  }

  /// For the exception that is being handled. Any other than the library's own ends the job.
  static bool is_regrouping(const Generation& generation) {
    try {
      throw;
    } catch (const Regrouped&) {
      return generation.abort_state->is_regrouping();
    } catch (...) {
      return false;
    }
  }

  static void fail(Crew& crew, const Generation& generation, const std::string& reason) {
    const AbortState& abort_state = *generation.abort_state;
    crew.end(Ending::failed, abort_state.is_settled() && !abort_state.is_regrouping()
                                 ? abort_state.reason()
                                 : reason);
  }

  LaunchOptions options_;
  CrewRules rules_;
  const Door* door_;
  FunctionRef<int(World&)> body_;
  int status_ = 0;
  bool has_served_ = false;
};

}  // namespace ddp::detail
