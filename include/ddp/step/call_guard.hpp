#pragma once

#include <atomic>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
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
    go_on(body);
  }

  /// The same for the rest of a call that has had its effect, which starts even after a failure.
  void go_on(FunctionRef<void()> body) {
    if (is_busy_.exchange(true)) throw_busy();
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

  [[nodiscard]] bool is_busy() const { return is_busy_; }

  void require_idle() const {
    if (is_busy_) throw_busy();
  }

  void require_no_values_lent(const char* action) const {
    if (lent_values_ > 0)
      throw_error("under ddp::Zero3, ", action, " cannot run inside with_values()");
  }

 private:
  [[noreturn]] static void throw_busy() {
    throw_error("a closure cannot call its own trainer, and two threads cannot call one at once");
  }

  Supervisor* supervisor_;
  Backend* backend_;
  int lent_values_ = 0;
  std::atomic<bool> is_busy_ = false;
};

/// Marks a thread as being in a step on a GPU. Two trainers' collectives could start in different
/// orders on two ranks, on which NCCL hangs, so one cannot step inside the other's closure.
class GpuStep {
 public:
  explicit GpuStep(const MemorySpace& space) : is_on_gpu_{space.gpu() != MemorySpace::host} {
    if (is_on_gpu_ && std::exchange(is_running, true))
      throw_error("on a GPU, a trainer cannot step inside another's closure; let them take turns");
  }

  GpuStep(const GpuStep&) = delete;
  GpuStep& operator=(const GpuStep&) = delete;

  ~GpuStep() {
    if (is_on_gpu_) is_running = false;
  }

 private:
  static inline thread_local bool is_running = false;
  bool is_on_gpu_;
};

}  // namespace ddp::detail
