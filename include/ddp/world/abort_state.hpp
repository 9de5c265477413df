#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Why a job failed, or why its world has to make way for another. It is settled once and then
/// never changes. Any thread may use it.
class AbortState {
 public:
  /// Does nothing if the abort_state is settled already.
  void settle(std::string_view reason) { settle(reason, /*is_regrouping=*/false); }
  void settle_as_regrouping(std::string_view reason) { settle(reason, /*is_regrouping=*/true); }

  [[nodiscard]] bool is_regrouping() const { return is_settled() && is_regrouping_; }
  [[nodiscard]] bool is_settled() const { return settled_.load(std::memory_order_acquire); }

  /// Requires `is_settled()`.
  [[nodiscard]] const std::string& reason() const { return reason_; }

  /// Requires `is_settled()`.
  [[noreturn]] void raise() const {
    if (is_regrouping_) throw Regrouped{reason_};
    throw Error{reason_};
  }

  /// The condition that wakes a sleeper when the abort_state is settled.
  [[nodiscard]] pollfd settled() const { return event_.is_set(); }

  void wait(Seconds limit) const { event_.wait(limit); }

  /// While it lives, `hear(reason)` is called on some thread just before the abort_state counts as
  /// settled. That must be quick, and must not throw.
  class Subscription {
   public:
    Subscription(const AbortState& abort_state, std::function<void(std::string_view)> hear)
        : abort_state_{&abort_state}, hear_{std::move(hear)} {
      const std::lock_guard lock{abort_state.mutex_};
      if (abort_state.is_settled()) hear_(abort_state.reason_);
      abort_state.subscriptions_.push_back(this);
    }
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription() {
      const std::lock_guard lock{abort_state_->mutex_};
      std::erase(abort_state_->subscriptions_, this);
    }

    /// If `hear` has been called, returns when the abort_state is settled.
    void catch_up() const { const std::lock_guard lock{abort_state_->mutex_}; }

   private:
    friend AbortState;

    const AbortState* abort_state_;
    std::function<void(std::string_view)> hear_;
  };

 private:
  void settle(std::string_view reason, bool is_regrouping) {
    const std::lock_guard lock{mutex_};
    if (is_settled()) return;
    reason_ = reason;
    is_regrouping_ = is_regrouping;
    for (const Subscription* subscription : subscriptions_) subscription->hear_(reason);
    settled_.store(true, std::memory_order_release);
    event_.set();
  }

  mutable std::mutex mutex_;
  mutable std::vector<const Subscription*> subscriptions_;
  std::atomic<bool> settled_ = false;
  std::string reason_;
  bool is_regrouping_ = false;
  Event event_;
};

}  // namespace ddp::detail
