#pragma once

#include <atomic>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/step/collective_queue.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Runs a trainer's public calls, and refuses those that come inside another or from a second
/// thread.
class CallGuard {
 public:
  CallGuard(Supervisor& supervisor, CollectiveQueue& queue)
      : supervisor_{&supervisor}, queue_{&queue} {}

  /// Runs `body`. If that throws, every rank does, and no bucket is left in flight.
  void run(FunctionRef<void()> body) {
    require_idle();
    // An earlier call of this step may have left buckets in flight, so this too must abandon them.
    run_after_effect([&] {
      supervisor_->throw_if_failed();
      body();
    });
  }

  /// Does the same for the rest of a call that has had its effect, and so starts even after a
  /// failure.
  void run_after_effect(FunctionRef<void()> body) {
    if (is_busy_.exchange(true)) throw_busy();
    try {
      supervisor_->guard(body);
    } catch (...) {
      queue_->abandon();
      is_busy_ = false;
      throw;
    }
    is_busy_ = false;
  }

  /// Runs the user's function of `with_values`, inside a call. That function may call
  /// `values_changed`, and `with_values` again.
  void run_with_values(FunctionRef<void()> function) {
    is_busy_ = false;
    ++with_values_depth_;
    function();
    --with_values_depth_;
  }

  /// Runs the user's function of `with_average`, inside a call. That function may only read.
  void run_with_average(FunctionRef<void()> function) {
    is_busy_ = false;
    is_averaged_ = true;
    function();
    is_averaged_ = false;
  }

  void require_outside_with_average(const auto& action) const {
    if (is_averaged_) throw_error(action, " cannot run inside with_average()");
  }

  [[nodiscard]] bool is_busy() const { return is_busy_; }

  /// It also throws in a forked child, which could not wait for the communication thread.
  void require_idle() const {
    supervisor_->require_unforked();
    if (is_busy_) throw_busy();
  }

  void require_outside_with_values(const char* action) const {
    if (with_values_depth_ > 0)
      throw_error("under ddp::Zero3, ", action, " cannot run inside with_values()");
  }

 private:
  [[noreturn]] static void throw_busy() {
    throw_error(
        "a closure cannot call its own trainer, nor can the function of evaluate(), and two "
        "threads cannot call one at once");
  }

  Supervisor* supervisor_;
  CollectiveQueue* queue_;
  int with_values_depth_ = 0;
  bool is_averaged_ = false;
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
