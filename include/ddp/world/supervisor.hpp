#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/gpu_choice.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/sampler_registry.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/watchdog.hpp"

namespace ddp::detail {

/// An error that every rank throws at the same place. It names its cause already.
class CommonError : public Error {
 public:
  using Error::Error;
};

/// "rank 2 failed: <message>", for the exception that is being handled.
inline std::string describe_current_exception(std::string_view rank) {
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

/// Keeps one rank in step with its world, and ends the job for every rank when one is not.
/// Everything that communicates goes through it. Failure is final: each later call throws the
/// same error. Any thread may use it.
class Supervisor {
 public:
  /// `outer` is for a group: that of the world which was split. A job has one abort_state.
  /// It takes the topology and the heartbeat links from `member`.
  Supervisor(Membership& member, const LaunchOptions& options, std::shared_ptr<Supervisor> outer)
      : rank_{member.rank},
        topology_{std::move(member.topology)},
        options_{options},
        outer_{std::move(outer)},
        job_{outer_ ? outer_->job_ : this},
        elastic_{outer_ ? outer_->elastic_ : member.elastic},
        log_{outer_ ? &outer_->log_ : nullptr},
        abort_state_{outer_ ? outer_->abort_state_ : or_new(member.abort_state)},
        watchdog_{rank_, topology_,     std::move(member.heartbeat_links),  options,
                  log_,  *abort_state_, outer_ ? &job_->watchdog_ : nullptr} {}

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() {
    if (!abort_state_->is_regrouping()) log_.record_exit();
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(topology_.machines.size()); }
  [[nodiscard]] int local_rank() const { return topology_.count_beside(rank_, rank_); }
  [[nodiscard]] int local_size() const { return topology_.count_beside(rank_, size()); }
  /// This rank, for messages.
  [[nodiscard]] std::string name() const { return topology_.describe(rank_); }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const LaunchOptions& options() const { return options_; }
  [[nodiscard]] Seconds timeout() const { return options_.timeout; }
  [[nodiscard]] Seconds busy_timeout() const { return options_.busy_timeout; }
  [[nodiscard]] const AbortState& abort_state() const { return *abort_state_; }
  /// That of the world of all ranks.
  [[nodiscard]] const Supervisor& job() const { return *job_; }

  /// Null unless the job is elastic.
  [[nodiscard]] ElasticContext* elastic() const { return elastic_; }

  /// All worlds of a rank share it: its groups, and the generations of an elastic job.
  [[nodiscard]] GpuChoice& gpu() const { return elastic_ != nullptr ? elastic_->gpu : job_->gpu_; }

  [[nodiscard]] StallTimer& stall_timer() const { return job_->watchdog_.stall_timer(); }

  /// A random number that tells this job from others. An elastic job has one for all its ranks.
  [[nodiscard]] std::uint64_t job_id() const {
    return elastic_ != nullptr ? elastic_->job_id : job_->id_;
  }

  /// The samplers that were built on this world.
  [[nodiscard]] SamplerRegistry& samplers() { return samplers_; }

  /// See `MembershipLease::require`.
  void require_membership() const {
    if (elastic_ != nullptr) elastic_->lease.require();
  }

  /// A number for `Call::object`. Ranks build their objects in one order, so they agree on it.
  std::int32_t next_object() { return ++objects_; }

  /// Starts a collective call. The watchdog compares it with the peers' calls, which catches
  /// ranks that wait for each other in different places.
  void enter(const Call& call) {
    throw_if_failed();
    if (!UnloggedCalls::active()) log_.record(call);
  }

  /// Runs `body` as `call`, a send or a receive, which concerns only two ranks.
  void between_two(const Call& call, FunctionRef<void()> body) {
    throw_if_failed();
    log_.set_aside(call);
    body();
    log_.set_aside({});
  }

  /// For rank 0 when it has made its last call. The others need it as their judge.
  void outlast_peers() {
    log_.record_exit();
    watchdog_.outlast_neighbours(options_.busy_timeout);
  }

  /// Compares calls that have met in the same place, before any data is trusted.
  void expect_same(const Call& own, int peer, const Call& theirs) {
    if (own != theirs) fail_on_mismatch(own, peer, theirs);
  }

  [[noreturn]] void fail_on_mismatch(const Call& own, int peer, const Call& theirs) {
    fail(describe_mismatch(topology_, rank_, own, peer, theirs));
  }

  /// Runs `body`. If it throws, every rank does, with this rank's number and the message.
  template <std::invocable Body>
  decltype(auto) guard(Body&& body) {
    try {
      return std::forward<Body>(body)();
    } catch (...) {
      rethrow_on_all_ranks();
    }
  }

  /// Fails the job, and returns its first failure, which may be another.
  const std::string& report(std::string_view reason) {
    job_->watchdog_.complain(reason);
    return abort_state_->reason();
  }

  [[noreturn]] void fail(std::string_view reason) {
    report(reason);
    abort_state_->raise();
  }

  void throw_if_failed() {
    if (!abort_state_->is_settled()) return;
    if (abort_state_->is_regrouping() && stall_timer().is_main_thread()) job_->count_regrouped();
    fail(abort_state_->reason());
  }

  /// For a symptom, such as a broken connection. Whoever judges liveness gets time to find the
  /// cause. In an elastic job that is a whole timeout, since a rank that is silent must not fail
  /// it.
  void await_cause(Seconds usual) const {
    abort_state_->wait(elastic_ != nullptr ? 2 * options_.timeout + usual : usual);
  }

  /// For a data link that has closed. The peer may only be leaving because of a third rank.
  [[noreturn]] void fail_on_lost_link(int peer) {
    await_cause(std::min<Seconds>(options_.timeout, std::chrono::seconds{5}));
    fail(concat(name(), " lost its connection to ", topology_.describe(peer)));
  }

  /// Throws if the job has failed, or if `waited` is too long even for a peer that is alive.
  void check_wait(Seconds waited) {
    throw_if_failed();
    if (waited < std::min(options_.timeout, options_.busy_timeout)) return;
    const CallProgress own = log_.progress();
    const auto [awaited, stranded_for] = watchdog_.outlook();
    const auto peer = static_cast<int>(awaited.rank);
    // What a partner sent before it went on has had all that time to arrive.
    if (own.partner() && stranded_for > options_.timeout)
      fail_on_mismatch(own.aside, peer, awaited.progress.last);
    if (waited < options_.busy_timeout) return;

    const std::string complaint =
        concat(name(), " has waited ", options_.busy_timeout.count(), " s");
    if (own.partner() != peer && awaited.progress.calls >= own.calls) {
      fail(concat(complaint, " for its peers, which are alive; its last call was ", own.latest()));
    }
    fail(concat(complaint, " in ", own.latest(), " for ", topology_.describe(peer),
                ", which is alive but busy; its last call was ", awaited.progress.latest()));
  }

 private:
  static std::shared_ptr<AbortState> or_new(std::shared_ptr<AbortState> abort_state) {
    return abort_state ? std::move(abort_state) : std::make_shared<AbortState>();
  }

  /// Ends the job of a program that catches `Regrouped` and carries on. If the program drops that
  /// error too, only the end of the process can stop it.
  void count_regrouped() {
    constexpr int most = 100;
    constexpr std::string_view advice =
        " keeps catching ddp::Regrouped, which must leave the rank's function; throw it on";
    if (++regrouped_count_ < most || elastic_ == nullptr) return;
    elastic_->fail_job(concat(name(), advice));
    if (regrouped_count_ < 2 * most) throw CommonError{concat(name(), advice)};
    tell(concat(name(), advice));
    std::this_thread::sleep_for(std::chrono::seconds{1});  // The peers hear of the failure first.
    std::_Exit(EXIT_FAILURE);
  }

  [[noreturn]] void rethrow_on_all_ranks() {
    const std::string& reason = report(describe_current_exception(name()));
    if (abort_state_->is_regrouping()) abort_state_->raise();
    std::throw_with_nested(Error{reason});
  }

  int rank_;
  Topology topology_;
  LaunchOptions options_;
  std::shared_ptr<Supervisor> outer_;
  Supervisor* job_;
  ElasticContext* elastic_;
  GpuChoice gpu_;
  std::uint64_t id_ = read_as<std::uint64_t>(random_digest());
  int regrouped_count_ = 0;
  SamplerRegistry samplers_;
  std::atomic<std::int32_t> objects_ = 0;
  CallLog log_;
  std::shared_ptr<AbortState> abort_state_;
  Watchdog watchdog_;
};

}  // namespace ddp::detail
