#pragma once

#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Runs a trainer's public calls, and knows which may come inside which.
class CallGuard {
 public:
  CallGuard(Supervisor& supervisor, Backend& backend)
      : supervisor_{&supervisor}, backend_{&backend} {}

  /// If `body` throws, every rank does, and no bucket is left in flight.
  void operator()(FunctionRef<void()> body) {
    require_idle();
    supervisor_->throw_if_failed();
    is_busy_ = true;
    try {
      supervisor_->guard(body);
    } catch (...) {
      backend_->abandon();
      is_busy_ = false;
      throw;
    }
    is_busy_ = false;
  }

  /// Within a call, runs the user's function for `with_values`. That may call `values_changed`, and
  /// `with_values` again.
  void lend_values_to(FunctionRef<void()> function) {
    is_busy_ = false;
    ++lent_values_;
    function();
    --lent_values_;
  }

  void require_idle() const {
    if (is_busy_) throw_error("a closure cannot call its own trainer");
  }

  void require_no_values_lent(const char* action) const {
    if (lent_values_ > 0)
      throw_error("under ddp::Zero3, ", action, " cannot run inside with_values()");
  }

 private:
  Supervisor* supervisor_;
  Backend* backend_;
  int lent_values_ = 0;
  bool is_busy_ = false;
};

}  // namespace ddp::detail
