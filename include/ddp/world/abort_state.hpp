#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/clock.hpp"

struct pollfd;

namespace ddp::detail {

/// Why a job has failed, or why an elastic job must replace its world. Like a promise, it is
/// settled once and then never changes. Any thread may use it.
class AbortState {
 public:
  DDP_DECL AbortState();
  AbortState(const AbortState&) = delete;
  AbortState& operator=(const AbortState&) = delete;
  DDP_DECL ~AbortState();

  /// Does nothing if the state is settled already.
  DDP_DECL void settle(std::string_view reason, bool is_regrouping = false);
  void settle_as_regrouping(std::string_view reason) { settle(reason, /*is_regrouping=*/true); }

  [[nodiscard]] bool is_regrouping() const { return is_settled() && is_regrouping_; }
  [[nodiscard]] bool is_settled() const { return settled_.load(std::memory_order_acquire); }

  /// Requires `is_settled()`.
  [[nodiscard]] const std::string& reason() const { return reason_; }
  /// Throws the reason as `Regrouped` or as `Error`. Requires `is_settled()`.
  [[noreturn]] DDP_DECL void raise() const;

  /// Returns a condition for `poll` that holds once the state is settled.
  [[nodiscard]] DDP_DECL pollfd settled() const;
  /// Returns when the state is settled or `limit` has passed.
  DDP_DECL void wait(Seconds limit) const;

  /// While this lives, some thread calls `callback(reason)` just before the state counts as
  /// settled. The callback must be quick, and must not throw.
  class Subscription {
   public:
    DDP_DECL Subscription(const AbortState& state, std::function<void(std::string_view)> callback);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    DDP_DECL ~Subscription();

    /// If the callback has been called, this waits until `is_settled()` is true.
    DDP_DECL void catch_up() const;

   private:
    const AbortState* state_;
    std::function<void(std::string_view)> callback_;
  };

 private:
  struct Waiters;

  std::unique_ptr<Waiters> waiters_;
  std::atomic<bool> settled_ = false;
  std::string reason_;
  bool is_regrouping_ = false;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/abort_state.ipp"
#endif
