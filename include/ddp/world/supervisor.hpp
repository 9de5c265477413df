#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/gpu_choice.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

class CollectiveOrder;
class SamplerRegistry;
class StallTimer;
struct ElasticContext;
struct Membership;

/// An error that every rank throws at the same place, so its message needs no "rank 2 failed: ".
class CommonError : public Error {
 public:
  using Error::Error;
};

/// Returns "<rank> failed: <message>" for the exception that is being handled.
DDP_DECL std::string describe_current_exception(std::string_view rank);

/// Checks that one rank stays in step with its world, and aborts the job on every rank if it does
/// not. Everything that communicates goes through it. Any thread may use it.
///
/// Use `guard` or `fail` for an error after which the ranks may be out of step, such as one in the
/// middle of a collective. They need no cooperation from the peers, but they are final: every later
/// call throws the same error. If all ranks can still reach one place, use collective_error.hpp.
class Supervisor {
 public:
  /// Moves the topology and the heartbeat links out of `member`. For a group, `outer` belongs to
  /// the world that was split, and the two share one abort state.
  DDP_DECL Supervisor(Membership& member, const LaunchOptions& options,
                      std::shared_ptr<Supervisor> outer);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  DDP_DECL ~Supervisor();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(topology_.machines.size()); }
  [[nodiscard]] int local_rank() const { return topology_.count_beside(rank_, rank_); }
  [[nodiscard]] int local_size() const { return topology_.count_beside(rank_, size()); }
  /// Returns this rank's name for messages.
  [[nodiscard]] std::string name() const { return topology_.describe(rank_); }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const LaunchOptions& options() const { return options_; }
  [[nodiscard]] Seconds timeout() const { return options_.timeout; }
  [[nodiscard]] Seconds busy_timeout() const { return options_.busy_timeout; }
  [[nodiscard]] const AbortState& abort_state() const { return *abort_state_; }
  /// Returns the supervisor of the world of all ranks.
  [[nodiscard]] const Supervisor& job() const { return *job_; }
  /// Returns null unless the job is elastic.
  [[nodiscard]] ElasticContext* elastic() const { return elastic_; }
  /// Returns the rank's GPU, which its groups and the generations of an elastic job share.
  [[nodiscard]] DDP_DECL GpuChoice& gpu() const;
  [[nodiscard]] DDP_DECL CollectiveOrder& collective_order() const;
  [[nodiscard]] DDP_DECL StallTimer& stall_timer() const;
  /// Returns a random number that tells this job from others. Only in an elastic job is it the same
  /// on all ranks.
  [[nodiscard]] DDP_DECL std::uint64_t job_id() const;
  /// Returns the samplers that were built on this world.
  [[nodiscard]] DDP_DECL SamplerRegistry& samplers();

  /// Throws in a process that the rank has forked. That has none of the rank's threads or sockets,
  /// and would take the rank's place in shared memory. The job is not aborted.
  DDP_DECL void require_unforked() const;
  /// Throws if an elastic job has gone on without this rank. See `MembershipLease::require`.
  DDP_DECL void require_membership() const;

  /// Returns a number for `Call::object`. It is the same on ranks that build in the same order.
  std::int32_t next_object() { return ++objects_; }

  /// Logs the start of a collective call. The watchdog compares it with the peers' calls, which
  /// catches ranks that wait for each other in different places.
  DDP_DECL void enter(const Call& call);
  /// Runs `body` as `call`, which is a send or a receive and so is not in the order of collectives.
  DDP_DECL void between_two(const Call& call, FunctionRef<void()> body);
  /// Runs a call of a communicator. `stream` is its CUDA stream, or null.
  using Recorder = std::function<void(const Call& call, void* stream, FunctionRef<void()> body)>;

  /// Lets `recorder` run the program's own calls, so that it can time them. It may be null.
  void set_recorder(const Recorder* recorder) { recorder_ = recorder; }

  /// Runs `body`, which is a collective call of a communicator, through the recorder if there is
  /// one.
  void run_recorded(const Call& call, void* stream, const auto& body) const {
    const Recorder* recorder = recorder_;
    recorder != nullptr && !UnloggedCalls::active() ? (*recorder)(call, stream, body) : body();
  }

  /// Ends this rank's calls, and waits until the ranks below it in the `RankTree` have finished,
  /// because it monitors them and passes on their heartbeats.
  DDP_DECL void wait_for_peers();

  /// Aborts the job if a peer's message belongs to another call. Call it before using the data.
  void expect_same(const Call& own, int peer, const Call& theirs) {
    if (own != theirs) fail_on_mismatch(own, peer, theirs);
  }

  /// Runs `body`. If it throws, the job is aborted with this rank's name and the message.
  template <std::invocable Body>
  decltype(auto) guard(Body&& body) {
    try {
      return std::forward<Body>(body)();
    } catch (...) {
      rethrow_on_all_ranks();
    }
  }

  /// Aborts the job without throwing. Returns the job's first failure, which may not be `reason`.
  DDP_DECL const std::string& report(std::string_view reason);
  /// Aborts the job, and throws its first failure.
  [[noreturn]] DDP_DECL void fail(std::string_view reason);
  [[noreturn]] DDP_DECL void fail_on_mismatch(const Call& own, int peer, const Call& theirs);
  /// Calls `await_cause` before it fails, because the peer may have left over a third rank's error.
  [[noreturn]] DDP_DECL void fail_on_lost_link(int peer);
  DDP_DECL void throw_if_failed();

  /// Gives the failure detector `usual` to find the cause of a symptom, such as a broken link. An
  /// elastic job waits two timeouts longer, because a silent rank must not make it fail.
  DDP_DECL void await_cause(Seconds usual) const;
  /// Throws if the job has failed, or if `waited` is too long even for a peer that is alive.
  DDP_DECL void check_wait(Seconds waited);

 private:
  struct State;

  DDP_DECL void count_regrouped();
  [[noreturn]] DDP_DECL void rethrow_on_all_ranks();

  int rank_;
  int fork_depth_;
  Topology topology_;
  LaunchOptions options_;
  std::shared_ptr<Supervisor> outer_;
  Supervisor* job_;
  ElasticContext* elastic_;
  std::atomic<std::int32_t> objects_ = 0;
  std::atomic<const Recorder*> recorder_ = nullptr;
  std::shared_ptr<AbortState> abort_state_;
  std::unique_ptr<State> state_;  // It is last, because its watchdog thread reads the others.
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/supervisor.ipp"
#endif
