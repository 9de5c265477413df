#pragma once

#include <poll.h>

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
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
    for (int* flag : mirrors_) std::atomic_ref{* flag} = 1;
    settled_.store(true, std::memory_order_release);
    event_.set();
  }

  [[nodiscard]] bool is_settled() const { return settled_.load(std::memory_order_acquire); }

  /// Requires `is_settled()`.
  [[nodiscard]] const std::string& reason() const { return reason_; }

  /// The condition that wakes a sleeper when the verdict is settled.
  [[nodiscard]] pollfd settled() const { return event_.is_set(); }

  void wait(Seconds limit) const {
    pollfd condition = settled();
    for (const Stopwatch watch; !is_settled() && watch.elapsed() < limit;) {
      sleep_until_any({&condition, 1}, limit - watch.elapsed());
    }
  }

  /// While it lives, settling the verdict first sets a flag to 1. A GPU can read that.
  class Mirror {
   public:
    Mirror(const Verdict& verdict, int& flag) : verdict_{&verdict}, flag_{&flag} {
      const std::lock_guard lock{verdict.mutex_};
      flag = verdict.is_settled() ? 1 : 0;
      verdict.mirrors_.push_back(&flag);
    }
    Mirror(const Mirror&) = delete;
    Mirror& operator=(const Mirror&) = delete;
    ~Mirror() {
      const std::lock_guard lock{verdict_->mutex_};
      std::erase(verdict_->mirrors_, flag_);
    }

    /// Returns when the verdict is settled, if the flag says that it is about to be.
    void catch_up() const { const std::lock_guard lock{verdict_->mutex_}; }

   private:
    const Verdict* verdict_;
    int* flag_;
  };

 private:
  mutable std::mutex mutex_;
  mutable std::vector<int*> mirrors_;
  std::atomic<bool> settled_ = false;
  std::string reason_;
  Event event_;
};

}  // namespace ddp::detail
