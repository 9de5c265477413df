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

namespace ddp::detail {

/// Why a job failed. It is settled once and then never changes. Any thread may use it.
class Verdict {
 public:
  /// Does nothing if the verdict is settled already.
  void settle(std::string_view reason) {
    const std::lock_guard lock{mutex_};
    if (is_settled()) return;
    reason_ = reason;
    for (const Subscription* subscription : subscriptions_) subscription->hear_(reason);
    settled_.store(true, std::memory_order_release);
    event_.set();
  }

  [[nodiscard]] bool is_settled() const { return settled_.load(std::memory_order_acquire); }

  /// Requires `is_settled()`.
  [[nodiscard]] const std::string& reason() const { return reason_; }

  /// The condition that wakes a sleeper when the verdict is settled.
  [[nodiscard]] pollfd settled() const { return event_.is_set(); }

  void wait(Seconds limit) const { event_.wait(limit); }

  /// While it lives, `hear(reason)` is called on some thread just before the verdict counts as
  /// settled. That must be quick, and must not throw.
  class Subscription {
   public:
    Subscription(const Verdict& verdict, std::function<void(std::string_view)> hear)
        : verdict_{&verdict}, hear_{std::move(hear)} {
      const std::lock_guard lock{verdict.mutex_};
      if (verdict.is_settled()) hear_(verdict.reason_);
      verdict.subscriptions_.push_back(this);
    }
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription() {
      const std::lock_guard lock{verdict_->mutex_};
      std::erase(verdict_->subscriptions_, this);
    }

    /// If `hear` has been called, returns when the verdict is settled.
    void catch_up() const { const std::lock_guard lock{verdict_->mutex_}; }

   private:
    friend Verdict;

    const Verdict* verdict_;
    std::function<void(std::string_view)> hear_;
  };

 private:
  mutable std::mutex mutex_;
  mutable std::vector<const Subscription*> subscriptions_;
  std::atomic<bool> settled_ = false;
  std::string reason_;
  Event event_;
};

}  // namespace ddp::detail
