#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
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
#include "ddp/world/call.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/heartbeat.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/verdict.hpp"

namespace ddp::detail {

/// A thread that trades heartbeats with the neighbours in the star, and settles the verdict when
/// one dies, falls silent, fails or makes a different call.
///
/// The hub judges: the others send it their complaints and take its verdict, so every rank names
/// the same first failure. A rank judges for itself only when the hub is gone.
class Watchdog {
 public:
  Watchdog(int rank, std::vector<Link> links, const LaunchOptions& options, const CallLog& log,
           Verdict& verdict)
      : rank_{rank},
        timeout_{options.timeout},
        period_{std::min({longest_period, options.timeout / 8, options.busy_timeout / 8})},
        log_{&log},
        verdict_{&verdict} {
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

  /// Fails the job, and returns once the verdict is settled: on `reason` or an earlier failure.
  void complain(std::string_view reason) {
    if (rank_ != 0) {
      {
        const std::lock_guard lock{mutex_};
        if (complaint_.empty()) complaint_ = reason;
      }
      wake_.set();
      verdict_->wait(hearing_time);
    }
    verdict_->settle(reason);
    wake_.set();
  }

  /// As of the last heartbeats.
  [[nodiscard]] Laggard laggard() const {
    const std::lock_guard lock{mutex_};
    return laggard_;
  }

 private:
  static constexpr Seconds longest_period = std::chrono::milliseconds{100};
  /// How long a complaint waits for the hub's verdict, which comes at once unless it is frozen.
  static constexpr Seconds hearing_time = std::chrono::seconds{2};

  void run() {
    try {
      for (Stopwatch since_beat; watch(period_ - since_beat.elapsed());) {
        if (since_beat.elapsed() < period_) continue;
        since_beat = {};
        for (HeartbeatLink& link : links_) link.send_routine(heartbeat());
      }
    } catch (const std::exception& error) {
      verdict_->settle(concat("rank ", rank_, " failed: ", error.what()));
    }
    announce(verdict_->is_settled() ? verdict_->reason() : "");
  }

  /// Listens for up to `limit`, and judges what it heard. Returns whether to go on.
  bool watch(Seconds limit) {
    listen(limit);
    const std::lock_guard lock{mutex_};
    find_laggard();
    for (const HeartbeatLink& link : links_) judge(link);
    if (!complaint_.empty() && !verdict_->is_settled()) {
      const bool is_judge = rank_ == 0 || !links_.front().is_open();
      if (is_judge) {
        verdict_->settle(complaint_);
      } else if (!std::exchange(complaint_sent_, true)) {
        announce(complaint_);
      }
    }
    return !stopping_ && !verdict_->is_settled();
  }

  void listen(Seconds limit) {
    std::transform(links_.begin(), links_.end(), conditions_.begin(),
                   [](const HeartbeatLink& link) { return link.has_news(); });
    conditions_.back() = wake_.is_set();
    sleep_until_any(conditions_, limit);
    wake_.clear();
    const Seconds waited = since_listening_.lap(2 * period_);
    for (HeartbeatLink& link : links_) link.receive(waited);
  }

  void judge(const HeartbeatLink& link) {
    const Progress& peer = link.latest().progress;
    if (!link.failure().empty()) return verdict_->settle(link.failure());
    if (!link.has_finished()) {
      if (!link.is_open()) {
        return verdict_->settle(concat("rank ", link.peer(), " died"));
      }
      if (link.silence() > timeout_) {
        return verdict_->settle(concat("rank ", link.peer(), " has been silent for ",
                                       timeout_.count(), " s; its last call was ", peer.last));
      }
    }
    const std::optional<Call> own = log_->conflict_with(peer);
    if (own && complaint_.empty()) {
      complaint_ = describe_mismatch(rank_, *own, link.peer(), peer.last);
    }
  }

  void find_laggard() {
    if (rank_ != 0) {
      laggard_ = links_.front().latest().laggard;
      return;
    }
    laggard_ = {0, log_->progress()};
    for (const HeartbeatLink& link : links_) {
      const Progress& peer = link.latest().progress;
      if (peer.calls < laggard_.progress.calls) laggard_ = {link.peer(), peer};
    }
  }

  [[nodiscard]] Heartbeat heartbeat() const { return {log_->progress(), laggard_}; }

  void announce(std::string_view failure) const {
    for (const HeartbeatLink& link : links_) link.send(heartbeat(), failure);
  }

  int rank_;
  Seconds timeout_;
  Seconds period_;
  const CallLog* log_;
  Verdict* verdict_;
  Event wake_;

  // Only the thread uses these.
  std::vector<HeartbeatLink> links_;
  std::vector<pollfd> conditions_;
  LapTimer since_listening_;
  bool complaint_sent_ = false;

  mutable std::mutex mutex_;
  std::string complaint_;
  Laggard laggard_;  // Only the thread writes it.
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace ddp::detail
