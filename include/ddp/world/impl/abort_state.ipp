#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "ddp/detail/posix/poll.hpp"
#include "ddp/error.hpp"
#include "ddp/world/abort_state.hpp"

namespace ddp::detail {

struct AbortState::Waiters {
  std::mutex mutex;
  std::vector<const std::function<void(std::string_view)>*> callbacks;
  Event event;
};

DDP_DECL AbortState::AbortState() : waiters_{std::make_unique<Waiters>()} {}
DDP_DECL AbortState::~AbortState() = default;

DDP_DECL void AbortState::abort(std::string_view reason, bool is_regrouping) {
  const std::lock_guard lock{waiters_->mutex};
  if (is_aborted()) return;
  reason_ = reason;
  is_regrouping_ = is_regrouping;
  for (const auto* callback : waiters_->callbacks) (*callback)(reason);
  aborted_.store(true, std::memory_order_release);
  waiters_->event.set();
}

DDP_DECL void AbortState::raise() const {
  if (is_regrouping_) throw Regrouped{reason_};
  throw Error{reason_};
}

DDP_DECL pollfd AbortState::aborted_event() const { return waiters_->event.is_set(); }
DDP_DECL void AbortState::wait(Seconds limit) const { waiters_->event.wait(limit); }

DDP_DECL AbortState::Subscription::Subscription(const AbortState& state,
                                                std::function<void(std::string_view)> callback)
    : state_{&state}, callback_{std::move(callback)} {
  const std::lock_guard lock{state.waiters_->mutex};
  if (state.is_aborted()) callback_(state.reason_);
  state.waiters_->callbacks.push_back(&callback_);
}

DDP_DECL AbortState::Subscription::~Subscription() {
  const std::lock_guard lock{state_->waiters_->mutex};
  std::erase(state_->waiters_->callbacks, &callback_);
}

DDP_DECL void AbortState::Subscription::catch_up() const {
  const std::lock_guard lock{state_->waiters_->mutex};
}

}  // namespace ddp::detail
