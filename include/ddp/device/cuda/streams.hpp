#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/nvtx_range.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/worker.hpp"
#include "ddp/error.hpp"
#include "ddp/world/collective_order.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Orders the work on a GPU's two streams: the user's compute stream, and a communication stream.
///
/// A worker thread enqueues the communication. A call of NCCL can take long to reach a stream, and
/// would meanwhile keep the closure from launching its next kernels.
class StreamPair {
 public:
  StreamPair(Supervisor& supervisor, int gpu, cudaStream_t compute)
      : supervisor_{&supervisor}, gpu_{gpu}, compute_{compute} {
    require_shared_by_threads(compute);
  }

  /// Returns the compute stream. It also makes the GPU current, since `ready` may come from a
  /// thread that has not used it yet.
  [[nodiscard]] cudaStream_t compute() const {
    use_gpu(gpu_);
    return compute_;
  }
  [[nodiscard]] cudaStream_t communication() const { return communication_.get(); }

  void communicate(Worker::Task task) {
    cudaStream_t stream = compute();
    if (pending_ == launches_.size()) launches_.push_back({this, task});
    Launch& launch = launches_[pending_++];
    launch.task = task;
    launch.inputs_ready.record(stream);
    ++unlaunched_;
    supervisor_->collective_order().note_started({group(), static_cast<std::int64_t>(pending_)});
    worker_.submit(launch);
  }

  /// Orders later compute after one task. The host waits only until the task is enqueued.
  void await_task(std::size_t number) {
    worker_.await(number);
    join(launches_[number].done);
  }

  void await_communication() {
    if (const std::exception_ptr failure = drain()) std::rethrow_exception(failure);
    use_gpu(gpu_);
    communicated_.record(communication());
    join(communicated_);
  }

  /// Orders later compute after whatever is left of the communication, so that memory is safe to
  /// free or to reuse.
  void abandon_communication() {
    drain();
    try {
      await_communication();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken GPU has stopped anyway.
    }
  }

  /// Runs `task`, and orders its work on `other` with the compute stream. Any thread may call it.
  void compute_on(cudaStream_t other, Worker::Task task) {
    order(compute(), other);
    task();
    order(other, compute());
  }

  /// Waits for both streams. The wait has two parts, so that a rank whose own GPU is stuck falls
  /// behind in the world's order of calls, and is the one that the error names.
  void synchronize() {
    const NvtxRange range{"ddp::wait"};
    is_joined_ = false;
    all_done_.record(compute());
    const ScopedTimer own_work{Activity::compute};
    await_own_work(own_work_done_);
    supervisor_->enter({.name = "the wait for its GPU"});
    const ScopedTimer peers_work{Activity::waiting};
    poll_until([&] { return all_done_.is_reached(); },
               [&](Seconds waited) { supervisor_->check_wait(waited); });
  }

  /// Waits for the compute stream. Nothing may have been communicated since `synchronize`, so that
  /// no peer can hold the GPU up.
  void synchronize_compute() {
    const NvtxRange range{"ddp::wait"};
    all_done_.record(compute());
    poll_until([&] { return all_done_.is_reached(); },
               [&](Seconds waited) { check_busy_timeout(waited); });
  }

  /// Copies after all compute so far, and waits for that. The first wait keeps a failure or a stuck
  /// GPU in sight, since a copy of pageable memory may block inside CUDA.
  void copy_now(std::span<const std::byte> from, void* to) {
    if (from.empty()) return;
    all_done_.record(compute());
    await_own_work(all_done_);
    check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, compute()),
               "copy a GPU's memory");
    synchronize_compute();
  }

 private:
  /// Waits for work that needs no peer, and throws if the job fails meanwhile.
  void await_own_work(const GpuEvent& done) {
    poll_until([&] { return done.is_reached(); },
               [&](Seconds waited) {
                 supervisor_->throw_if_failed();
                 check_busy_timeout(waited);
               });
  }

  /// One task for the worker. It has events of its own, since the next task may be submitted before
  /// the worker has waited for this one's inputs.
  struct Launch {
    StreamPair* streams;
    Worker::Task task;
    GpuEvent inputs_ready{};
    GpuEvent done{};

    void operator()() const {
      const NvtxRange range{"ddp::communicate"};
      use_gpu(streams->gpu_);
      inputs_ready.precede(streams->communication());
      streams->supervisor_->collective_order().launch(task);
      --streams->unlaunched_;
      done.record(streams->communication());
    }
  };

  [[nodiscard]] int group() const {
    const std::vector<int>& job_ranks = supervisor_->topology().job_ranks;
    return job_ranks.empty() ? 0 : job_ranks.front();
  }

  std::exception_ptr drain() {
    pending_ = 0;
    std::exception_ptr failure = worker_.drain();
    supervisor_->collective_order().note_awaited(group(), unlaunched_.exchange(0));
    return failure;
  }

  void check_busy_timeout(Seconds waited) const {
    if (waited < supervisor_->busy_timeout()) return;
    supervisor_->fail(concat("the GPU of ", supervisor_->name(),
                             " has not finished its own work in ",
                             supervisor_->busy_timeout().count(), " s"));
  }

  void order(cudaStream_t first, cudaStream_t then) {
    if (first == then) return;
    const std::lock_guard lock{ordering_};
    ordering_event_.record(first);
    ordering_event_.precede(then);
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
  GpuEvent ordering_event_;
  bool is_joined_ = false;  // Whether compute has waited for communication since `synchronize`.
  std::deque<Launch> launches_;
  std::size_t pending_ = 0;
  std::atomic<std::int64_t> unlaunched_ = 0;
  Worker worker_;
};

}  // namespace ddp::detail
