#pragma once

#include <cstddef>
#include <deque>
#include <exception>
#include <mutex>
#include <utility>

#include <cuda_runtime_api.h>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/worker.hpp"
#include "ddp/error.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// The order between a GPU's two lanes: the user's compute stream, and a communication stream.
///
/// A thread of its own enqueues the communication. A call of NCCL can take long to reach a stream,
/// and would meanwhile keep the closure from launching its next kernels.
class Lanes {
 public:
  Lanes(Supervisor& supervisor, int gpu, cudaStream_t compute)
      : supervisor_{&supervisor}, gpu_{gpu}, compute_{compute} {
    require_shared_by_threads(compute);
  }

  /// Any thread may ask: `ready` may come from one that has not used this GPU yet.
  [[nodiscard]] cudaStream_t compute() const {
    use_gpu(gpu_);
    return compute_;
  }
  [[nodiscard]] cudaStream_t communication() const { return communication_.get(); }

  void communicate(Worker::Task task) {
    cudaStream_t stream = compute();
    if (pending_ == errands_.size()) errands_.push_back({this, task});
    Errand& errand = errands_[pending_++];
    errand.task = task;
    errand.inputs_ready.record(stream);
    worker_.submit(errand);
  }

  /// The host waits only until the task is enqueued.
  void await_task(std::size_t number) {
    worker_.await(number);
    join(errands_[number].done);
  }

  void await_communication() {
    pending_ = 0;
    if (const std::exception_ptr failure = worker_.drain()) std::rethrow_exception(failure);
    use_gpu(gpu_);
    communicated_.record(communication());
    join(communicated_);
  }

  /// Later compute comes after whatever is left of the communication, so that memory is safe to
  /// free or to reuse.
  void abandon_communication() {
    pending_ = 0;
    worker_.drain();
    try {
      await_communication();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken GPU has stopped anyway.
    }
  }

  /// Any thread may call it.
  void compute_on(cudaStream_t other, Worker::Task task) {
    order(compute(), other);
    task();
    order(other, compute());
  }

  /// The host's wait. It has two parts, so that a rank whose own GPU is stuck falls behind in the
  /// world's order of calls, and is the one that the error names.
  void finish() {
    const NvtxRange range{"ddp::wait"};
    is_joined_ = false;
    all_done_.record(compute());
    const ScopedTimer catching_up{Activity::compute};
    poll_until([&] { return own_work_done_.is_reached(); },
               [&](Seconds waited) {
                 supervisor_->throw_if_failed();
                 require_patience(waited);
               });
    supervisor_->enter({.name = "the wait for its GPU"});
    const ScopedTimer for_the_peers{Activity::waiting};
    poll_until([&] { return all_done_.is_reached(); },
               [&](Seconds waited) { supervisor_->check_wait(waited); });
  }

  /// The same if nothing was communicated since, so that no peer can hold the GPU up.
  void finish_own_work() {
    const NvtxRange range{"ddp::wait"};
    all_done_.record(compute());
    poll_until([&] { return all_done_.is_reached(); },
               [&](Seconds waited) { require_patience(waited); });
  }

 private:
  /// Each has an event of its own: the next `record` may come before the worker has waited.
  struct Errand {
    const Lanes* lanes;
    Worker::Task task;
    GpuEvent inputs_ready{};
    GpuEvent done{};

    void operator()() const {
      const NvtxRange range{"ddp::communicate"};
      use_gpu(lanes->gpu_);
      inputs_ready.precede(lanes->communication());
      task();
      done.record(lanes->communication());
    }
  };

  void require_patience(Seconds waited) const {
    if (waited < supervisor_->busy_timeout()) return;
    supervisor_->fail(concat("the GPU of ", supervisor_->name(),
                             " has not finished its own work in ",
                             supervisor_->busy_timeout().count(), " s"));
  }

  void order(cudaStream_t first, cudaStream_t then) {
    if (first == then) return;
    const std::lock_guard lock{ordering_};
    handed_over_.record(first);
    handed_over_.precede(then);
  }

  void join(const GpuEvent& communicated) {
    if (!std::exchange(is_joined_, true)) own_work_done_.record(compute());
    communicated.precede(compute());
  }

  Supervisor* supervisor_;
  int gpu_;
  cudaStream_t compute_;
  OwnedStream communication_ = make_urgent_stream();
  GpuEvent own_work_done_;
  GpuEvent communicated_;
  GpuEvent all_done_;
  std::mutex ordering_;
  GpuEvent handed_over_;
  bool is_joined_ = false;  // Whether compute has waited for communication since the last `finish`.
  std::deque<Errand> errands_;
  std::size_t pending_ = 0;
  Worker worker_;
};

}  // namespace ddp::detail
