#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/child_process.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The ranks of a job as processes of this machine. Those still running end with this object.
class LocalJob {
 public:
  LocalJob(const LaunchOptions& options, int restarts, StopSignal& notice,
           FunctionRef<int(World&)> body)
      : options_{options},
        notice_{&notice},
        records_{map_memory(static_cast<std::size_t>(options.ranks) * sizeof(RankRecord),
                            MAP_SHARED | MAP_ANONYMOUS)} {
    std::vector<Membership> members = connect_locally(static_cast<int>(options.ranks), restarts);
    ranks_.reserve(members.size());
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      ranks_.emplace_back([&] {
        notice.leave_to_parent();
        Membership own = std::move(members[rank]);
        members.clear();  // A link closes with its rank only if no other process holds it.
        keep_nccl_on_loopback();
        try {
          World world = make_world(std::move(own), options);
          run_rank_as_process(world, body, record(rank));
        } catch (...) {
          record(rank).status = EXIT_FAILURE;
          record(rank).set_failure(describe_current_exception(concat("rank ", rank)));
        }
        record(rank).completed = true;
        return record(rank).status;
      });
    }
  }

  /// Waits until all ranks have ended, or the grace after a failure has. Prints the failure once.
  int finish() {
    for (Seconds nap = shortest_nap; reap_ended_ranks(); nap = std::min(2 * nap, longest_nap)) {
      if (since_failure_ && since_failure_->elapsed() > options_.grace) {
        blame(Evidence::hearsay, EXIT_FAILURE, job_failure_);
        break;
      }
      pass_notice_on();
      watch_for_stuck_ranks();
      std::this_thread::sleep_for(nap);
    }
    pass_notice_on();
    return announce_end(status_, cause_);
  }

  /// The signal by which this process was given notice, or 0.
  [[nodiscard]] int notice() const { return notice_signal_; }

 private:
  static constexpr Seconds shortest_nap = std::chrono::microseconds{500};
  static constexpr Seconds longest_nap = std::chrono::milliseconds{20};

  /// The survivors know only that a rank died. The launcher knows how, so its account wins.
  enum class Evidence : unsigned char { none, hearsay, own_status, sudden_end };

  RankRecord& record(std::size_t rank) {
    return reinterpret_cast<RankRecord*>(records_.get())[rank];
  }

  void pass_notice_on() {
    const int signal = notice_->take();
    if (signal == 0) return;
    notice_signal_ = signal;
    for (const ChildProcess& rank : ranks_) rank.send(signal);
  }

  /// Returns whether any rank is still running.
  bool reap_ended_ranks() {
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (const auto ending = ranks_[rank].reap()) examine(rank, *ending);
    }
    return running_ranks() > 0;
  }

  [[nodiscard]] std::ptrdiff_t running_ranks() const {
    return std::count_if(ranks_.begin(), ranks_.end(),
                         [](const ChildProcess& rank) { return rank.is_running(); });
  }

  /// Ranks can be stuck where no peer is left to end the job: stopped after the others have ended,
  /// or all unable to wind up after a failure, as behind a GPU that hangs.
  void watch_for_stuck_ranks() {
    const Seconds lap = since_looking_.lap(10 * longest_nap);
    const bool one_has_ended = running_ranks() < std::ssize(ranks_);
    std::size_t rank = 0;
    while (rank < ranks_.size() && !record(rank).has_failure &&
           !(one_has_ended && ranks_[rank].is_stopped()))
      ++rank;
    stuck_for_ = rank < ranks_.size() ? stuck_for_ + lap : Seconds{};
    if (stuck_for_ <= options_.timeout || since_failure_) return;
    job_failure_ = record(rank).has_failure ? record(rank).failure.data()
                                            : concat("rank ", rank, " has been stopped for ",
                                                     options_.timeout.count(), " s");
    since_failure_.emplace();
  }

  void examine(std::size_t rank, ChildProcess::Exit ending) {
    const RankRecord& left = record(rank);
    const int number = static_cast<int>(rank);
    if (ending.signal != 0 || !left.completed) {
      blame(Evidence::sudden_end, ending.as_failure(),
            concat("rank ", rank, " ", describe_sudden_end(ending)));
    } else if (left.has_failure) {
      job_failure_ = left.failure.data();
      const bool is_cause = job_failure_ == describe_exit_status(number, left.status);
      blame(is_cause ? Evidence::own_status : Evidence::hearsay, left.status, job_failure_);
    }
  }

  /// Starts the grace period. A status of 0, from a rank that caught the error, blames nobody.
  void blame(Evidence evidence, int status, std::string cause) {
    if (!since_failure_) since_failure_.emplace();
    if (status == 0 || evidence <= evidence_) return;
    evidence_ = evidence;
    status_ = status;
    cause_ = std::move(cause);
  }

  LaunchOptions options_;
  StopSignal* notice_;
  int notice_signal_ = 0;
  std::shared_ptr<std::byte> records_;
  std::vector<ChildProcess> ranks_;
  LapTimer since_looking_;
  Seconds stuck_for_{};
  std::optional<Stopwatch> since_failure_;
  std::string job_failure_;
  Evidence evidence_ = Evidence::none;
  int status_ = 0;
  std::string cause_;
};

}  // namespace ddp::detail
