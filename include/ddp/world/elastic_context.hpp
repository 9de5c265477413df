#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/error.hpp"
#include "ddp/world/gpu_choice.hpp"

namespace ddp::detail {

/// Whether this process still belongs to its elastic job. One that was frozen cannot know until it
/// has heard from the others again. Any thread may use it.
class MembershipLease {
 public:
  void extend_to(Clock::time_point time) { end_ = time; }
  void revoke() { is_revoked_ = true; }
  /// For the end of the job: it stays as it is now.
  void settle() { Clock::now() > end_.load() ? revoke() : extend_to(Clock::time_point::max()); }

  /// Call it right before changing what the job keeps on a disk.
  void require() const {
    while (!is_revoked_ && Clock::now() > end_.load())
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    if (is_revoked_) throw_error("the job has gone on without this rank");
  }

 private:
  std::atomic<Clock::time_point> end_ = Clock::time_point::max();
  std::atomic<bool> is_revoked_ = false;
};

/// The state of a training run, as of one commit.
struct ElasticSnapshot {
  /// 0 if there is none.
  std::int64_t commits = 0;
  std::vector<std::byte> entries{};
  /// The state as the next step found it, without the trained tensors. It is empty if this rank did
  /// not get that far.
  std::vector<std::byte> at_next_step{};
  /// In that case, this names something that the program had changed since the commit, if anything.
  std::string changed_since{};
};

/// What a process of an elastic job keeps from one generation to the next.
struct ElasticContext {
  MembershipLease lease;
  /// Its number on its machine. Unlike its local rank, that stays.
  int seat = -1;
  GpuChoice gpu;

  /// In the order in which the rank's function makes their keepers.
  std::deque<ElasticSnapshot> snapshots;
  std::size_t keepers_made = 0;
  /// For each keeper, the most steps that it is known to have committed on any rank.
  std::deque<std::atomic<std::int64_t>> steps_reached = std::deque<std::atomic<std::int64_t>>(1);

  /// For each directory of checkpoints, the time since the last save that was confirmed.
  std::map<std::string, Stopwatch> since_save;

  /// Set while a regrouping would lose every step, since the state is sharded and not yet saved.
  std::atomic<bool> is_unsaved = false;

  /// It is 0 until a newcomer has learnt it.
  std::uint64_t job_id = 0;
  std::function<void(std::string_view reason)> fail_job;

  /// Keeps SIGTERM from ending the process while no `Checkpoints` is there to hear it.
  std::unique_ptr<StopSignal> notice;
  bool was_given_notice = false;
};

}  // namespace ddp::detail
