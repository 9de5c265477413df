#pragma once

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <thread>

#include "ddp/detail/posix/at_fork.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/world/collective_order.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/sampler_registry.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/watchdog.hpp"

namespace ddp::detail {

DDP_DECL std::string describe_current_exception(std::string_view rank) {
  try {
    throw;
  } catch (const CommonError& error) {
    return error.what();
  } catch (const std::exception& error) {
    return concat(rank, " failed: ", error.what());
  } catch (...) {
    return concat(rank, " failed: it threw something that is not a std::exception");
  }
}

struct Supervisor::State {
  State(const Supervisor& owner, std::vector<Link> links)
      : log{owner.outer_ ? &owner.outer_->state_->log : nullptr},
        watchdog{owner.rank_,
                 owner.topology_,
                 std::move(links),
                 owner.options_,
                 log,
                 *owner.abort_state_,
                 owner.outer_ ? &owner.job_->state_->watchdog : nullptr} {}

  GpuChoice gpu;
  CollectiveOrder collective_order;
  std::uint64_t id = read_as<std::uint64_t>(random_digest());
  int regrouped_count = 0;
  SamplerRegistry samplers;
  CallLog log;
  Watchdog watchdog;
};

DDP_DECL Supervisor::Supervisor(Membership& member, const LaunchOptions& options,
                                std::shared_ptr<Supervisor> outer)
    : rank_{member.rank},
      fork_depth_{fork_depth()},
      topology_{std::move(member.topology)},
      options_{options},
      outer_{std::move(outer)},
      job_{outer_ ? outer_->job_ : this},
      elastic_{outer_ ? outer_->elastic_ : member.elastic},
      abort_state_{outer_ ? outer_->abort_state_ : member.abort_state} {
  if (!abort_state_) abort_state_ = std::make_shared<AbortState>();
  state_ = std::make_unique<State>(*this, std::move(member.heartbeat_links));
}

DDP_DECL Supervisor::~Supervisor() {
  if (!abort_state_->is_regrouping()) state_->log.record_exit();
}

DDP_DECL GpuChoice& Supervisor::gpu() const {
  return elastic_ != nullptr ? elastic_->gpu : job_->state_->gpu;
}

DDP_DECL CollectiveOrder& Supervisor::collective_order() const {
  return job_->state_->collective_order;
}

DDP_DECL StallTimer& Supervisor::stall_timer() const {
  return job_->state_->watchdog.stall_timer();
}
DDP_DECL SamplerRegistry& Supervisor::samplers() { return state_->samplers; }

DDP_DECL std::uint64_t Supervisor::job_id() const {
  return elastic_ != nullptr ? elastic_->job_id : job_->state_->id;
}

DDP_DECL void Supervisor::require_unforked() const {
  if (fork_depth() == fork_depth_) return;
  throw_error("this process was forked from ", name(),
              ", and cannot use its trainer, loader or communicators; make this call in the rank");
}

DDP_DECL void Supervisor::require_membership() const {
  if (elastic_ != nullptr) elastic_->lease.require();
}

DDP_DECL void Supervisor::enter(const Call& call) {
  throw_if_failed();
  if (!UnloggedCalls::active()) state_->log.record(call);
}

DDP_DECL void Supervisor::between_two(const Call& call, FunctionRef<void()> body) {
  throw_if_failed();
  state_->log.set_unordered(call);
  body();
  state_->log.set_unordered({});
}

DDP_DECL void Supervisor::wait_for_peers() {
  state_->log.record_exit();
  state_->watchdog.wait_for_subtree(options_.busy_timeout);
}

DDP_DECL const std::string& Supervisor::report(std::string_view reason) {
  job_->state_->watchdog.report(reason);
  return abort_state_->reason();
}

DDP_DECL void Supervisor::fail(std::string_view reason) {
  require_unforked();
  report(reason);
  abort_state_->raise();
}

DDP_DECL void Supervisor::fail_on_mismatch(const Call& own, int peer, const Call& theirs) {
  fail(describe_mismatch(topology_, rank_, own, peer, theirs));
}

DDP_DECL void Supervisor::fail_on_lost_link(int peer) {
  await_cause(std::min<Seconds>(options_.timeout, std::chrono::seconds{5}));
  fail(concat(name(), " lost its connection to ", topology_.describe(peer)));
}

DDP_DECL void Supervisor::throw_if_failed() {
  require_unforked();
  if (!abort_state_->is_aborted()) return;
  if (abort_state_->is_regrouping() && stall_timer().is_main_thread()) job_->count_regrouped();
  fail(abort_state_->reason());
}

DDP_DECL void Supervisor::await_cause(Seconds usual) const {
  abort_state_->wait(elastic_ != nullptr ? 2 * options_.timeout + usual : usual);
}

DDP_DECL void Supervisor::check_wait(Seconds waited) {
  throw_if_failed();
  if (waited < std::min(options_.timeout, options_.busy_timeout)) return;
  const CallProgress own = state_->log.progress();
  if (own.last == exit_call) return;  // The others may have any amount of work left.
  const auto [awaited, partner_ahead_for] = state_->watchdog.wait_status();
  const auto peer = static_cast<int>(awaited.rank);
  // Anything that the partner sent before its next collective would have arrived by now.
  if (own.partner() && partner_ahead_for > options_.timeout)
    fail_on_mismatch(own.unordered, peer, awaited.progress.last);
  if (waited < options_.busy_timeout) return;

  const std::string start = concat(name(), " has waited ", options_.busy_timeout.count(), " s");
  if (own.partner() != peer && awaited.progress.calls >= own.calls)
    fail(concat(start, " for its peers, which are alive; its last call was ", own.latest()));
  fail(concat(start, " in ", own.latest(), " for ", topology_.describe(peer),
              ", which is alive but busy; its last call was ", awaited.progress.latest()));
}

/// Fails the job of a program that keeps catching `Regrouped`. If the program swallows that failure
/// too, this ends the process.
DDP_DECL void Supervisor::count_regrouped() {
  constexpr int most = 100;
  constexpr std::string_view advice =
      " keeps catching ddp::Regrouped, which must leave the rank's function; throw it on";
  if (++state_->regrouped_count < most || elastic_ == nullptr) return;
  elastic_->fail_job(concat(name(), advice));
  if (state_->regrouped_count < 2 * most) throw CommonError{concat(name(), advice)};
  tell(concat(name(), advice));
  std::this_thread::sleep_for(std::chrono::seconds{1});  // The peers must get the failure first.
  std::_Exit(EXIT_FAILURE);
}

DDP_DECL void Supervisor::rethrow_on_all_ranks() {
  require_unforked();
  const std::string& reason = report(describe_current_exception(name()));
  if (abort_state_->is_regrouping()) abort_state_->raise();
  std::throw_with_nested(Error{reason});
}

}  // namespace ddp::detail
