#pragma once

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/heartbeat.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// The failure detector: a thread that exchanges heartbeats between rank 0 and the other ranks. It
/// aborts the job when a rank dies, falls silent, fails or makes a different call, or in a
/// deadlock.
///
/// The other ranks report their errors to rank 0 and adopt its decision, so every rank names the
/// same first failure. A rank decides for itself only when rank 0 is gone. A group's watchdog
/// runs on the thread of the job's and reports to that, and only compares calls for as long as the
/// job's rank 0 is there. In an elastic job, the `MembershipService` detects deaths and silence
/// instead.
class Watchdog {
 public:
  Watchdog(int rank, const Topology& topology, std::vector<Link> links,
           const LaunchOptions& options, const CallLog& log, AbortState& abort_state,
           Watchdog* job_watchdog)
      : rank_{rank},
        topology_{&topology},
        timeout_{options.timeout},
        period_{std::min({longest_period, options.timeout / 8, options.busy_timeout / 8})},
        log_{&log},
        abort_state_{&abort_state},
        job_watchdog_{job_watchdog},
        is_elastic_{options.min_ranks > 0},
        is_alone_{links.empty()} {
    links_.reserve(links.size());
    for (Link& link : links) links_.emplace_back(std::move(link));
    conditions_.resize(links_.size() + 1);
    if (links_.empty()) return;
    if (job_watchdog_ == nullptr) {
      thread_ = start_helper_thread("ddp-watchdog", [this] { run(); });
    } else {
      const std::lock_guard lock{job_watchdog_->groups_mutex_};
      job_watchdog_->groups_.push_back(this);
    }
  }

  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Sends a last heartbeat, and waits for no answer.
  ~Watchdog() {
    if (job_watchdog_ != nullptr) {
      std::unique_lock lock{job_watchdog_->groups_mutex_};
      std::erase(job_watchdog_->groups_, this);
      lock.unlock();
      send_last_heartbeat();
      await_delivery();
      return;
    }
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    wake_.set();
    if (thread_.joinable()) thread_.join();
  }

  /// Fails the job. Returns once the abort state holds `reason` or an earlier failure. It requires
  /// the job's watchdog.
  void report(std::string_view reason) {
    if (rank_ != 0) {
      post(reason);
      abort_state_->wait(reply_timeout);
    }
    abort_state_->abort(reason);
    wake_.set();
  }

  /// Waits until the peers have finished, the job has failed, or `limit` has passed.
  void wait_for_peers(Seconds limit) const {
    std::array conditions{became_alone_.is_set(), abort_state_->aborted_event()};
    for (const Stopwatch watch;
         !is_alone_ && !abort_state_->is_aborted() && watch.elapsed() < limit;)
      sleep_until_any(conditions, limit - watch.elapsed());
  }

  /// Only the timer of the job's watchdog is used.
  [[nodiscard]] StallTimer& stall_timer() { return stall_timer_; }

  struct WaitStatus {
    /// See `Heartbeat::awaited`.
    RankProgress awaited;
    /// How long the peer of this rank's send or receive has been in a later collective call.
    Seconds partner_ahead_for;
  };

  /// Returns the status as of the last heartbeats.
  [[nodiscard]] WaitStatus wait_status() const {
    const std::lock_guard lock{mutex_};
    return wait_status_;
  }

 private:
  static constexpr Seconds longest_period = std::chrono::milliseconds{100};
  /// How long a report waits for rank 0's decision, which comes at once unless rank 0 is frozen.
  static constexpr Seconds reply_timeout = std::chrono::seconds{2};
  static constexpr Seconds unwinding_time = std::chrono::seconds{1};
  /// How long the last heartbeat may take to reach the peer's machine. The peer need not read it.
  static constexpr Seconds delivery_time = std::chrono::milliseconds{500};

  void post(std::string_view reason) {
    {
      const std::lock_guard lock{mutex_};
      if (error_.empty()) error_ = reason;
    }
    wake_.set();
  }

  void run() {
    try {
      for (Stopwatch since_beat; watch(period_ - since_beat.elapsed());) {
        if (since_beat.elapsed() < period_) continue;
        since_beat = {};
        is_stalled_ = stall_timer_.is_stalled(is_any_retransmitting);
        send_heartbeats();
        const std::lock_guard lock{groups_mutex_};
        for (Watchdog* group : groups_) {
          if (group->watch(Seconds{})) group->send_heartbeats();
        }
      }
    } catch (const std::exception& error) {
      abort_state_->abort(concat(topology_->describe(rank_), " failed: ", error.what()));
    }
    send_last_heartbeat();
    {
      const std::lock_guard lock{groups_mutex_};
      for (const Watchdog* group : groups_) group->send_last_heartbeat();
    }
    await_delivery();
  }

  void send_heartbeats() {
    for (HeartbeatLink& link : links_) link.send_periodic(heartbeat_for(link));
  }

  void send_last_heartbeat() const {
    if (!abort_state_->is_regrouping())
      broadcast(abort_state_->is_aborted() ? abort_state_->reason() : "");
  }

  void await_delivery() const {
    const auto is_delivering = [](const HeartbeatLink& link) { return link.is_delivering(); };
    for (const Stopwatch watch; !abort_state_->is_regrouping() && watch.elapsed() < delivery_time &&
                                std::any_of(links_.begin(), links_.end(), is_delivering);)
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }

  /// Waits up to `limit` for heartbeats, and checks them. Returns whether the thread should go on.
  bool watch(Seconds limit) {
    const Seconds lap = receive(limit);
    std::unique_lock lock{mutex_};
    update_progress(lap);
    for (const HeartbeatLink& link : links_) check_peer(link);
    if (rank_ == 0 && job_watchdog_ == nullptr) check_for_deadlock(lap);
    const bool is_stopping = stopping_;
    const std::string error = error_;
    lock.unlock();
    if (!error.empty() && !abort_state_->is_aborted()) forward(error);
    return !is_stopping && !abort_state_->is_aborted();
  }

  /// Receives the heartbeats that have arrived, and returns the time since the last call.
  Seconds receive(Seconds limit) {
    std::transform(links_.begin(), links_.end(), conditions_.begin(),
                   [](const HeartbeatLink& link) { return link.condition(); });
    conditions_.back() = wake_.is_set();
    sleep_until_any(conditions_, limit);
    wake_.clear();
    const Seconds lap = since_receive_.lap(2 * period_);
    for (HeartbeatLink& link : links_) link.receive(lap);
    return lap;
  }

  void forward(const std::string& error) {
    if (job_watchdog_ != nullptr) {
      job_watchdog_->post(error);
    } else if (rank_ == 0 || !links_.front().is_open() ||
               (since_error_ && since_error_->elapsed() > reply_timeout)) {
      abort_state_->abort(error);
    } else if (!since_error_) {
      since_error_.emplace();
      broadcast(error);
    }
  }

  void check_peer(const HeartbeatLink& link) {
    const CallProgress& peer = link.latest().progress;
    if (!link.failure().empty()) return abort_state_->abort(link.failure());
    if (!is_elastic_ && (job_watchdog_ == nullptr || job_watchdog_->is_alone_) &&
        !link.has_finished()) {
      if (!link.is_open()) return report_lost(link, " died");
      if (link.silence() > timeout_)
        return report_lost(link, concat(" has been silent for ", timeout_.count(), " s"));
    }
    const std::optional<Call> own = log_->conflict_with(peer);
    // A rank may have left its group by an exception, which then gets time to be reported.
    const bool may_be_unwinding =
        job_watchdog_ != nullptr &&
        (own == exit_call || (link.has_finished() && link.silence() < unwinding_time));
    if (own && error_.empty() && !may_be_unwinding) {
      error_ = describe_mismatch(*topology_, rank_, *own, link.peer(), peer.last);
    }
  }

  void check_for_deadlock(Seconds lap) {
    const auto cannot_act = [&](const HeartbeatLink& link) {
      return link.has_finished() || (link.latest().is_stalled != 0 && link.silence() < 4 * period_);
    };
    const auto is_waiting = [](const HeartbeatLink& link) { return !link.has_finished(); };
    const CallProgress own = log_->progress();
    const bool is_blocked =
        own.last == exit_call ? std::any_of(links_.begin(), links_.end(), is_waiting) : is_stalled_;
    const bool is_stuck = is_blocked && std::all_of(links_.begin(), links_.end(), cannot_act);
    stuck_for_ = is_stuck ? stuck_for_ + lap : Seconds{};
    if (stuck_for_ < StallTimer::confirmation_time) return;
    std::vector<RankProgress> ranks{{rank_, own}};
    for (const HeartbeatLink& link : links_) ranks.push_back({link.peer(), link.latest().progress});
    abort_state_->abort(concat("the ranks are in a deadlock, since each has waited ",
                               StallTimer::limit.count(), " s for another",
                               describe_others(ranks)));
  }

  void report_lost(const HeartbeatLink& link, std::string_view how) {
    std::vector<RankProgress> others{{rank_, log_->progress()}};
    for (const HeartbeatLink& other : links_) {
      if (&other != &link) others.push_back({other.peer(), other.latest().progress});
    }
    abort_state_->abort(concat(topology_->describe(link.peer()), how, "; its last call was ",
                               link.latest().progress, describe_others(others)));
  }

  void update_progress(Seconds lap) {
    const CallProgress own = log_->progress();
    slowest_ = {rank_, own};
    for (const HeartbeatLink& link : links_) {
      const CallProgress& peer = link.latest().progress;
      if (peer.calls < slowest_.progress.calls) slowest_ = {link.peer(), peer};
    }
    is_alone_ = std::all_of(links_.begin(), links_.end(), [&](const HeartbeatLink& link) {
      return link.has_finished() && (rank_ == 0 || !link.is_open());
    });
    if (is_alone_) became_alone_.set();
    const RankProgress awaited = rank_ == 0 ? awaited_by(own) : links_.front().latest().awaited;
    const bool is_partner_ahead =
        own.partner() == awaited.rank && awaited.progress.calls > own.calls;
    wait_status_ = {awaited, is_partner_ahead ? wait_status_.partner_ahead_for + lap : Seconds{}};
  }

  /// Returns the rank that `waiter` waits for. It runs on rank 0, whose links are in rank order.
  [[nodiscard]] RankProgress awaited_by(const CallProgress& waiter) const {
    const int partner = waiter.partner().value_or(-1);
    if (partner < 0 || partner > std::ssize(links_)) return slowest_;
    if (partner == 0) return {0, log_->progress()};
    return {partner, links_[static_cast<std::size_t>(partner) - 1].latest().progress};
  }

  [[nodiscard]] Heartbeat heartbeat_for(const HeartbeatLink& link) const {
    Heartbeat heartbeat{.progress = log_->progress(), .is_stalled = is_stalled_ ? 1U : 0U};
    // nvcc 13.0 crashes on this as a conditional expression.
    if (rank_ == 0) heartbeat.awaited = awaited_by(link.latest().progress);
    return heartbeat;
  }

  void broadcast(std::string_view failure) const {
    for (const HeartbeatLink& link : links_) link.send(heartbeat_for(link), failure);
  }

  int rank_;
  const Topology* topology_;
  Seconds timeout_;
  Seconds period_;
  const CallLog* log_;
  AbortState* abort_state_;
  Watchdog* job_watchdog_;
  bool is_elastic_;
  Event wake_;
  /// It is set once all peers have left normally. Rank 0 counts only once it stops monitoring.
  std::atomic<bool> is_alone_;
  Event became_alone_;
  StallTimer stall_timer_;

  // Only the thread uses these.
  std::vector<HeartbeatLink> links_;
  std::vector<pollfd> conditions_;
  LapTimer since_receive_;
  RankProgress slowest_;
  Seconds stuck_for_{};
  std::optional<Stopwatch> since_error_;  // It starts when the error is sent to rank 0.
  bool is_stalled_ = false;

  mutable std::mutex mutex_;
  std::string error_;
  WaitStatus wait_status_{};
  bool stopping_ = false;

  std::mutex groups_mutex_;  // It is locked before the `mutex_` of any watchdog.
  std::vector<Watchdog*> groups_;
  std::thread thread_;
};

}  // namespace ddp::detail
