#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/notice.hpp"
#include "ddp/error.hpp"
#include "ddp/world/gpu_choice.hpp"

namespace ddp::detail {

/// Whether this process still belongs to its elastic job. One that was frozen cannot know until it
/// has heard from the others again. Any thread may use it.
class Warrant {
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
struct Keepsake {
  /// 0 if there is none.
  std::int64_t commits = 0;
  std::vector<std::byte> entries{};
};

/// What a process of an elastic job keeps from one generation to the next.
struct Tenure {
  Warrant warrant;
  /// Its number on its machine. Unlike its local rank, that stays.
  int seat = -1;
  GpuChoice gpu;

  /// In the order in which the rank's function makes their keepers.
  std::deque<Keepsake> keepsakes;
  std::size_t keepers_made = 0;
  int keepers_alive = 0;

  /// Keeps SIGTERM from ending the process while no `Checkpoints` is there to hear it.
  std::unique_ptr<Notice> notice;
  bool was_given_notice = false;
};

}  // namespace ddp::detail
