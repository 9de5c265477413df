#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "ddp/detail/function_ref.hpp"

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
    if (fork_error_) std::rethrow_exception(fork_error_);
    const std::lock_guard lock{mutex_};
    if (!is_closed_) return;
    await_();
    set_closed(false);
  }

  void close() {
    const std::lock_guard lock{mutex_};
    ++closings_;
    set_closed(true);
  }

  /// Ends the trainer's part. If the value has not arrived, `refuse` throws for each later reader.
  void abandon(Await refuse) {
    set_await(std::move(refuse));
    is_abandoned_ = true;
  }

  /// Call it in a forked child, which has neither the thread that gathers nor any that held the
  /// mutex. Readers get `error` unless the gate has been open since `closings()` was `closings`.
  void note_fork(std::uint64_t closings, std::exception_ptr error) {
    fork_error_ = std::move(error);
    if (closings_ != closings) set_closed(true);
  }

  [[nodiscard]] std::uint64_t closings() const { return closings_; }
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
  std::exception_ptr fork_error_;
  std::atomic<std::uint64_t> closings_ = 0;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<bool> was_requested_ = false;
};

}  // namespace ddp::detail
