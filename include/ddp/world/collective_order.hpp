#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "ddp/detail/function_ref.hpp"

namespace ddp::detail {

/// Puts the collectives that a rank runs on its GPU into the order in which the program started
/// them, over all its groups and communicators. NCCL can deadlock without one such order. Any
/// thread may use it.
///
/// A trainer's collectives are launched by its worker thread, so a program's own waits until
/// `is_launched`. On the GPU, each collective waits for the event of the one before.
class CollectiveOrder {
 public:
  /// Says how many collectives a trainer has started since it last awaited all of them.
  struct Position {
    /// The job's rank that is rank 0 of the trainer's group.
    std::int64_t group = 0;
    std::int64_t started = 0;
  };

  void note_started(Position position) {
    ++unlaunched_;
    const std::lock_guard lock{mutex_};
    position_ = position;
  }

  /// Runs `task`, which launches a collective that was started. It is in order already.
  void launch(FunctionRef<void()> task) {
    is_worker = true;
    task();
    --unlaunched_;
  }

  /// `dropped` collectives were started, but will not be launched since an earlier one has failed.
  void note_awaited(std::int64_t group, std::int64_t dropped) {
    unlaunched_ -= dropped;
    const std::lock_guard lock{mutex_};
    position_ = {group, 0};
  }

  [[nodiscard]] bool is_launched() const { return is_worker || unlaunched_ == 0; }

  [[nodiscard]] Position position() const {
    const std::lock_guard lock{mutex_};
    return is_worker ? Position{} : position_;
  }

  /// Takes the event that will follow the next collective. Returns that of the last, or null if its
  /// communicator is gone.
  std::shared_ptr<const void> exchange_event(std::weak_ptr<const void> next) {
    const std::lock_guard lock{mutex_};
    return std::exchange(event_, std::move(next)).lock();
  }

 private:
  static inline thread_local bool is_worker = false;

  std::atomic<std::int64_t> unlaunched_ = 0;
  mutable std::mutex mutex_;
  Position position_;
  std::weak_ptr<const void> event_;
};

}  // namespace ddp::detail
