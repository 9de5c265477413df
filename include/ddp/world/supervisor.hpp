#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/verdict.hpp"
#include "ddp/world/watchdog.hpp"

namespace ddp::detail {

/// An error that every rank throws at the same place. It names its cause already.
class CommonError : public Error {
 public:
  using Error::Error;
};

/// "rank 2 failed: <message>", for the exception that is being handled.
inline std::string describe_current_exception(int rank) {
  try {
    throw;
  } catch (const CommonError& error) {
    return error.what();
  } catch (const std::exception& error) {
    return concat("rank ", rank, " failed: ", error.what());
  } catch (...) {
    return concat("rank ", rank, " failed: it threw something that is not a std::exception");
  }
}

/// Keeps one rank in step with its world, and ends the job for every rank when one is not.
/// Everything that communicates goes through it. Failure is final: each later call throws the
/// same error. Any thread may use it.
class Supervisor {
 public:
  Supervisor(int rank, int size, std::vector<Link> heartbeat_links, const LaunchOptions& options)
      : rank_{rank},
        size_{size},
        options_{options},
        watchdog_{rank, std::move(heartbeat_links), options, log_, verdict_} {}

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() { log_.record(exit_call); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Seconds busy_timeout() const { return options_.busy_timeout; }
  [[nodiscard]] const Verdict& verdict() const { return verdict_; }

  /// A number for `Call::object`. Ranks build their objects in one order, so they agree on it.
  std::int32_t next_object() { return ++objects_; }

  /// Starts a collective call. The watchdog compares it with the peers' calls, which catches
  /// ranks that wait for each other in different places.
  void enter(const Call& call) {
    throw_if_failed();
    if (!UnloggedCalls::active()) log_.record(call);
  }

  /// Compares calls that have met in the same place, before any data is trusted.
  void expect_same(const Call& own, int peer, const Call& theirs) {
    if (own != theirs) fail(describe_mismatch(rank_, own, peer, theirs));
  }

  /// Runs `body`. If it throws, every rank does, with this rank's number and the message.
  template <std::invocable Body>
  decltype(auto) guard(Body&& body) {
    try {
      return std::forward<Body>(body)();
    } catch (...) {
      std::throw_with_nested(Error{report(describe_current_exception(rank_))});
    }
  }

  /// Fails the job, and returns its first failure, which may be another.
  const std::string& report(std::string_view reason) {
    watchdog_.complain(reason);
    return verdict_.reason();
  }

  [[noreturn]] void fail(std::string_view reason) { throw Error{report(reason)}; }

  void throw_if_failed() {
    if (verdict_.is_settled()) fail(verdict_.reason());
  }

  /// For a data link that has closed. The peer may only be leaving because of a third rank, so
  /// the watchdog gets time to find the cause.
  [[noreturn]] void fail_on_lost_link(int peer) {
    verdict_.wait(std::min<Seconds>(options_.timeout, std::chrono::seconds{5}));
    fail(concat("rank ", rank_, " lost its connection to rank ", peer));
  }

  /// Throws if the job has failed, or if `waited` is too long even for a peer that is alive.
  void check_wait(Seconds waited) {
    throw_if_failed();
    if (waited < options_.busy_timeout) return;
    const Progress own = log_.progress();
    const Laggard laggard = watchdog_.laggard();
    const std::string complaint =
        concat("rank ", rank_, " has waited ", options_.busy_timeout.count(), " s");
    if (laggard.progress.calls >= own.calls) {
      fail(concat(complaint, " for its peers, which are alive; its last call was ", own.last));
    }
    fail(concat(complaint, " in ", own.last, " for rank ", laggard.rank,
                ", which is alive but busy; its last call was ", laggard.progress.last));
  }

 private:
  int rank_;
  int size_;
  LaunchOptions options_;
  std::atomic<std::int32_t> objects_ = 0;
  CallLog log_;
  Verdict verdict_;
  Watchdog watchdog_;
};

}  // namespace ddp::detail
