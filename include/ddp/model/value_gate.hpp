#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Makes the readers of a `Parameter`'s value wait while a trainer is still gathering it, under
/// `overlap_gather`. The two share ownership of the gate. Any thread may read.
class ValueGate {
 public:
  /// It blocks until the value has arrived, and throws if that never will.
  using Await = std::function<void()>;
  using Follower = FunctionRef<void(bool is_closed)>;

  /// The program's reads go through this.
  void request() {
    if (!was_requested_) was_requested_ = true;
    open();
  }

  /// Waits for the value if the gate is closed. The gate stays closed if that throws.
  void open() {
    if (!is_closed_) return;
    if (is_forked_)
      throw_error(
          "this process was forked before a weight had arrived; fork between steps, on the thread "
          "that makes them");
    const std::lock_guard lock{mutex_};
    if (!is_closed_) return;
    await_();
    set_closed(false);
  }

  void close() {
    const std::lock_guard lock{mutex_};
    set_closed(true);
  }

  /// Ends the trainer's part. If the value has not arrived, `refuse` throws for each later reader.
  void abandon(Await refuse) {
    set_await(std::move(refuse));
    is_abandoned_ = true;
  }

  /// Call it in a forked child, which has neither the thread that gathers nor any that held the
  /// mutex.
  void note_fork() { is_forked_ = true; }

  /// Returns whether the value will never arrive.
  [[nodiscard]] bool is_lost() const { return is_abandoned_ && is_closed_; }
  [[nodiscard]] bool was_requested() const { return was_requested_; }
  void forget_request() { was_requested_ = false; }

  void set_await(Await await) {
    const std::lock_guard lock{mutex_};
    await_ = std::move(await);
  }

  /// A framework's tensor can be read without a request, so it follows each change of the gate.
  void set_follower(std::optional<Follower> follower) {
    const std::lock_guard lock{mutex_};
    follower_ = follower;
  }

 private:
  void set_closed(bool is_closed) {
    if (follower_) (*follower_)(is_closed);
    is_closed_ = is_closed;
  }

  std::mutex mutex_;
  Await await_;
  std::optional<Follower> follower_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<bool> is_forked_ = false;
  std::atomic<bool> was_requested_ = false;
};

}  // namespace ddp::detail
