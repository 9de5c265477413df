#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/clock.hpp"

struct pollfd;  // NOLINT(readability-identifier-naming): it is POSIX's.

namespace ddp::detail {

/// Why a job has failed, or why an elastic job must replace its world. Like a promise, it is
/// aborted once and then never changes. Any thread may use it.
class AbortState {
 public:
  DDP_DECL AbortState();
  AbortState(const AbortState&) = delete;
  AbortState& operator=(const AbortState&) = delete;
  DDP_DECL ~AbortState();

  /// Does nothing if the state is aborted already.
  DDP_DECL void abort(std::string_view reason, bool is_regrouping = false);
  void abort_for_regrouping(std::string_view reason) { abort(reason, /*is_regrouping=*/true); }

  [[nodiscard]] bool is_regrouping() const { return is_aborted() && is_regrouping_; }
  [[nodiscard]] bool is_aborted() const { return aborted_.load(std::memory_order_acquire); }

  /// Requires `is_aborted()`.
  [[nodiscard]] const std::string& reason() const { return reason_; }
  /// Throws the reason as `Regrouped` or as `Error`. Requires `is_aborted()`.
  [[noreturn]] DDP_DECL void raise() const;

  /// Returns a condition for `poll` that holds once the state is aborted.
  [[nodiscard]] DDP_DECL pollfd aborted_event() const;
  /// Returns when the state is aborted or `limit` has passed.
  DDP_DECL void wait(Seconds limit) const;

  /// While this lives, some thread calls `callback(reason)` just before the state counts as
  /// aborted. The callback must be quick, and must not throw.
  class Subscription {
   public:
    DDP_DECL Subscription(const AbortState& state, std::function<void(std::string_view)> callback);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    DDP_DECL ~Subscription();

    /// If the callback has been called, this waits until `is_aborted()` is true.
    DDP_DECL void catch_up() const;

   private:
    const AbortState* state_;
    std::function<void(std::string_view)> callback_;
  };

 private:
  struct Waiters;

  std::unique_ptr<Waiters> waiters_;
  std::atomic<bool> aborted_ = false;
  std::string reason_;
  bool is_regrouping_ = false;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/abort_state.ipp"
#endif
