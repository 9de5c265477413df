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

/// A thread that trades heartbeats with the neighbours in the star, and settles the abort_state
/// when one dies, falls silent, fails or makes a different call, or when all wait for each other.
///
/// The hub judges: the others send it their complaints and take its abort_state, so every rank
/// names the same first failure. A rank judges for itself only when the hub is gone. A group's
/// watchdog takes its complaints to the job's, its chief, and only compares calls while that has a
/// hub. In an elastic job every watchdog leaves deaths and silence to the `Crew`.
class Watchdog {
 public:
  Watchdog(int rank, const Topology& topology, std::vector<Link> links,
           const LaunchOptions& options, const CallLog& log, AbortState& abort_state,
           Watchdog* chief)
      : rank_{rank},
        topology_{&topology},
        timeout_{options.timeout},
        period_{std::min({longest_period, options.timeout / 8, options.busy_timeout / 8})},
        log_{&log},
        abort_state_{&abort_state},
        chief_{chief},
        is_elastic_{options.min_ranks > 0},
        is_alone_{links.empty()} {
    links_.reserve(links.size());
    for (Link& link : links) links_.emplace_back(std::move(link));
    conditions_.resize(links_.size() + 1);
    if (!links_.empty()) thread_ = start_helper_thread("ddp-watchdog", [this] { run(); });
  }

  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Sends a last heartbeat, and waits for no answer.
  ~Watchdog() {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    wake_.set();
    if (thread_.joinable()) thread_.join();
  }

  /// Fails the job, and returns once the abort_state is settled: on `reason` or an earlier failure.
  void complain(std::string_view reason) {
    if (rank_ != 0) {
      {
        const std::lock_guard lock{mutex_};
        if (complaint_.empty()) complaint_ = reason;
      }
      wake_.set();
      abort_state_->wait(hearing_time);
    }
    abort_state_->settle(reason);
    wake_.set();
  }

  /// Goes on judging until the neighbours have finished, the job has failed, or `limit` has passed.
  void outlast_neighbours(Seconds limit) const {
    std::array conditions{became_alone_.is_set(), abort_state_->settled()};
    for (const Stopwatch watch;
         !is_alone_ && !abort_state_->is_settled() && watch.elapsed() < limit;)
      sleep_until_any(conditions, limit - watch.elapsed());
  }

  /// Only that of the job's watchdog counts.
  [[nodiscard]] StallTimer& stall_timer() { return stall_timer_; }

  struct Outlook {
    /// See `Heartbeat::awaited`.
    RankProgress awaited;
    /// How long this rank's partner in a send or a receive has been in a later collective call.
    Seconds stranded_for;
  };

  /// As of the last heartbeats.
  [[nodiscard]] Outlook outlook() const {
    const std::lock_guard lock{mutex_};
    return outlook_;
  }

 private:
  static constexpr Seconds longest_period = std::chrono::milliseconds{100};
  /// How long a complaint waits for the hub's abort_state, which comes at once unless it is frozen.
  static constexpr Seconds hearing_time = std::chrono::seconds{2};
  static constexpr Seconds unwinding_time = std::chrono::seconds{1};
  /// How long the last heartbeat may take to cross the network. It waits for no process.
  static constexpr Seconds delivery_time = std::chrono::milliseconds{500};

  [[nodiscard]] bool is_delivering() const {
    return std::any_of(links_.begin(), links_.end(),
                       [](const HeartbeatLink& link) { return link.is_delivering(); });
  }

  void run() {
    try {
      for (Stopwatch since_beat; watch(period_ - since_beat.elapsed());) {
        if (since_beat.elapsed() < period_) continue;
        since_beat = {};
        is_stalled_ = stall_timer_.is_stalled();
        for (HeartbeatLink& link : links_) link.send_routine(heartbeat_for(link));
      }
    } catch (const std::exception& error) {
      abort_state_->settle(concat(topology_->describe(rank_), " failed: ", error.what()));
    }
    if (abort_state_->is_regrouping()) return;
    announce(abort_state_->is_settled() ? abort_state_->reason() : "");
    for (const Stopwatch watch; watch.elapsed() < delivery_time && is_delivering();)
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }

  /// Listens for up to `limit`, and judges what it heard. Returns whether to go on.
  bool watch(Seconds limit) {
    const Seconds lap = listen(limit);
    std::unique_lock lock{mutex_};
    look_around(lap);
    for (const HeartbeatLink& link : links_) judge(link);
    if (rank_ == 0 && chief_ == nullptr) look_for_deadlock(lap);
    const bool is_stopping = stopping_;
    const std::string complaint = complaint_;
    lock.unlock();
    if (!complaint.empty() && !abort_state_->is_settled()) lodge(complaint);
    return !is_stopping && !abort_state_->is_settled();
  }

  /// Returns the time since the last call.
  Seconds listen(Seconds limit) {
    std::transform(links_.begin(), links_.end(), conditions_.begin(),
                   [](const HeartbeatLink& link) { return link.has_news(); });
    conditions_.back() = wake_.is_set();
    sleep_until_any(conditions_, limit);
    wake_.clear();
    const Seconds lap = since_listening_.lap(2 * period_);
    for (HeartbeatLink& link : links_) link.receive(lap);
    return lap;
  }

  void lodge(const std::string& complaint) {
    if (chief_ != nullptr) {
      chief_->complain(complaint);
    } else if (rank_ == 0 || !links_.front().is_open()) {
      abort_state_->settle(complaint);
    } else if (!std::exchange(complaint_sent_, true)) {
      announce(complaint);
    }
  }

  void judge(const HeartbeatLink& link) {
    const CallProgress& peer = link.latest().progress;
    if (!link.failure().empty()) return abort_state_->settle(link.failure());
    if (!is_elastic_ && (chief_ == nullptr || chief_->is_alone_) && !link.has_finished()) {
      if (!link.is_open()) return condemn(link, " died");
      if (link.silence() > timeout_)
        return condemn(link, concat(" has been silent for ", timeout_.count(), " s"));
    }
    const std::optional<Call> own = log_->conflict_with(peer);
    // A rank may have left its group by an exception, which then gets time to be reported.
    const bool may_be_unwinding =
        chief_ != nullptr &&
        (own == exit_call || (link.has_finished() && link.silence() < unwinding_time));
    if (own && complaint_.empty() && !may_be_unwinding) {
      complaint_ = describe_mismatch(*topology_, rank_, *own, link.peer(), peer.last);
    }
  }

  void look_for_deadlock(Seconds lap) {
    const auto cannot_act = [&](const HeartbeatLink& link) {
      return link.has_finished() || (link.latest().is_stalled != 0 && link.silence() < 4 * period_);
    };
    const auto is_waiting = [](const HeartbeatLink& link) { return !link.has_finished(); };
    const CallProgress own = log_->progress();
    const bool waits_in_vain =
        own.last == exit_call ? std::any_of(links_.begin(), links_.end(), is_waiting) : is_stalled_;
    const bool is_stuck = waits_in_vain && std::all_of(links_.begin(), links_.end(), cannot_act);
    stuck_for_ = is_stuck ? stuck_for_ + lap : Seconds{};
    if (stuck_for_ < StallTimer::confirmation_time) return;
    std::vector<RankProgress> ranks{{rank_, own}};
    for (const HeartbeatLink& link : links_) ranks.push_back({link.peer(), link.latest().progress});
    abort_state_->settle(concat("the ranks are in a deadlock, since each has waited ",
                                StallTimer::limit.count(), " s for another",
                                describe_others(ranks)));
  }

  void condemn(const HeartbeatLink& link, std::string_view fate) {
    std::vector<RankProgress> others{{rank_, log_->progress()}};
    for (const HeartbeatLink& other : links_) {
      if (&other != &link) others.push_back({other.peer(), other.latest().progress});
    }
    abort_state_->settle(concat(topology_->describe(link.peer()), fate, "; its last call was ",
                                link.latest().progress, describe_others(others)));
  }

  void look_around(Seconds lap) {
    const CallProgress own = log_->progress();
    laggard_ = {rank_, own};
    for (const HeartbeatLink& link : links_) {
      const CallProgress& peer = link.latest().progress;
      if (peer.calls < laggard_.progress.calls) laggard_ = {link.peer(), peer};
    }
    is_alone_ = std::all_of(links_.begin(), links_.end(), [&](const HeartbeatLink& link) {
      return link.has_finished() && (rank_ == 0 || !link.is_open());
    });
    if (is_alone_) became_alone_.set();
    const RankProgress awaited = rank_ == 0 ? awaited_by(own) : links_.front().latest().awaited;
    const bool is_stranded = own.partner() == awaited.rank && awaited.progress.calls > own.calls;
    outlook_ = {awaited, is_stranded ? outlook_.stranded_for + lap : Seconds{}};
  }

  /// On the hub, whose links are in rank order.
  [[nodiscard]] RankProgress awaited_by(const CallProgress& waiter) const {
    const int partner = waiter.partner().value_or(-1);
    if (partner < 0 || partner > std::ssize(links_)) return laggard_;
    if (partner == 0) return {0, log_->progress()};
    return {partner, links_[static_cast<std::size_t>(partner) - 1].latest().progress};
  }

  [[nodiscard]] Heartbeat heartbeat_for(const HeartbeatLink& link) const {
    Heartbeat heartbeat{.progress = log_->progress(), .is_stalled = is_stalled_ ? 1U : 0U};
    // nvcc 13.0 crashes on this as a conditional expression.
    if (rank_ == 0) heartbeat.awaited = awaited_by(link.latest().progress);
    return heartbeat;
  }

  void announce(std::string_view failure) const {
    for (const HeartbeatLink& link : links_) link.send(heartbeat_for(link), failure);
  }

  int rank_;
  const Topology* topology_;
  Seconds timeout_;
  Seconds period_;
  const CallLog* log_;
  AbortState* abort_state_;
  Watchdog* chief_;
  bool is_elastic_;
  Event wake_;
  /// Whether all neighbours have left in good order. The hub may have finished, and still judge.
  std::atomic<bool> is_alone_;
  Event became_alone_;
  StallTimer stall_timer_;

  // Only the thread uses these.
  std::vector<HeartbeatLink> links_;
  std::vector<pollfd> conditions_;
  LapTimer since_listening_;
  RankProgress laggard_;
  Seconds stuck_for_{};
  bool complaint_sent_ = false;
  bool is_stalled_ = false;

  mutable std::mutex mutex_;
  std::string complaint_;
  Outlook outlook_{};
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace ddp::detail
