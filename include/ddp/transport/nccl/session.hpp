#pragma once

#include <optional>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "ddp/transport/vendor_support.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/memory.hpp"
#include "ddp/device/cuda/poll.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/cuda/select_gpu.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/transport/nccl/bootstrap.hpp"
#include "ddp/transport/nccl/handle.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Ties an NCCL communicator to a job. An error of NCCL fails the job, and a failure of the job
/// aborts the communicator, always in that order.
///
/// A thread monitors both, because the program may be blocked in CUDA behind a collective that will
/// never end, and only an abort can release it.
class NcclSession {
 public:
  using Collective = FunctionRef<ncclResult_t(ncclComm_t)>;

  /// Collective.
  NcclSession(World& world, Seconds init_timeout)
      : supervisor_{&supervisor_of(world)}, gpu_{select_gpu(world)} {
    const ncclUniqueId id = agree_on_nccl_id(world);
    supervisor_->guard([&] {
      connect(id, init_timeout);
      monitor_.emplace("ddp-nccl", *supervisor_, period, [this, seen = MonitorState{}]() mutable { monitor(seen); }, [this] { stop_collectives(); });
    });
  }

  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;

  /// Waits for the remaining collectives, which every rank has enqueued. Aborting one without
  /// failing the job would give the peers wrong sums.
  ~NcclSession() {
    const bool is_orderly = drain() && std::uncaught_exceptions() == exceptions_;
    monitor_.reset();
    if (is_orderly) handle_.close();
  }

  [[nodiscard]] int gpu() const { return gpu_; }

  /// Returns when the collective is enqueued on `stream`, ordered after the earlier ones.
  void enqueue(cudaStream_t stream, Collective collective) {
    enqueue(stream, collective, [&](Seconds waited) { check(waited); });
  }

  void wait() {
    poll_until([&] { return last_done_.is_reached(); }, [&](Seconds waited) { check(waited); });
    note_progress();
    throw_if_failed();
  }

  /// Records whether all collectives are done, so that the monitor thread need not ask CUDA.
  void note_progress() {
    const std::uint64_t enqueued = enqueued_;
    if (finished_ != enqueued && last_done_.query() != cudaErrorNotReady) finished_ = enqueued;
  }

  void throw_if_failed() {
    if (const ncclResult_t state = handle_.state(); is_error(state)) report(state);
    if (supervisor_->abort_state().is_settled()) stop_collectives();
    supervisor_->throw_if_failed();
  }

  void abort() {
    supervisor_->report(concat(supervisor_->name(), " aborted its NCCL communicator"));
    stop_collectives();
  }

 private:
  using Check = FunctionRef<void(Seconds)>;

  static constexpr Seconds period = std::chrono::milliseconds{50};
  /// How long a vague report of a failure waits for a more precise one.
  static constexpr Seconds grace_period = std::chrono::seconds{1};

  static bool is_error(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  /// NCCL connects the peers only at their first collective, so the set-up runs one.
  void connect(const ncclUniqueId& id, Seconds timeout) {
    const OwnedStream stream = make_urgent_stream();
    const Stopwatch watch;
    const auto check_deadline = [&](Seconds /*in_this_call*/) {
      if (watch.elapsed() > timeout) {
        supervisor_->report(concat(supervisor_->name(), " could not connect NCCL in ",
                                   timeout.count(), " s; NCCL_DEBUG=INFO shows what it tried"));
      }
      throw_if_failed();
    };
    complete(handle_.open(id, supervisor_->rank(), supervisor_->size()), check_deadline);
    int* data = warm_up_.as<int>().data();
    enqueue(
        stream.get(),
        [&](ncclComm_t communicator) {
          return ncclAllReduce(data, data, 1, ncclInt32, ncclSum, communicator, stream.get());
        },
        check_deadline);
    poll_until([&] { return last_done_.is_reached(); }, check_deadline);
  }

  void enqueue(cudaStream_t stream, Collective collective, Check check_wait) {
    use_gpu(gpu_);
    require_shared_by_threads(stream);
    last_done_.precede(stream);
    complete(handle_.call(collective), check_wait);
    last_done_.record(stream);
    ++enqueued_;
  }

  /// Polls until the last call is complete. Before that, nothing may follow it in NCCL or on its
  /// stream.
  void complete(ncclResult_t result, Check check_wait) {
    if (!is_error(result)) {
      poll_until([&] { return (result = handle_.state()) != ncclInProgress; }, check_wait);
    }
    if (!is_error(result)) return;
    report(result);
    throw_if_failed();
  }

  void check(Seconds waited) {
    throw_if_failed();
    supervisor_->check_wait(waited);
  }

  /// A broken connection is mostly a symptom, so the watchdog gets time to name the dead rank.
  void report(ncclResult_t error) {
    const std::string reason = describe_nccl_failure(supervisor_->name(), error);
    if (error == ncclRemoteError || error == ncclSystemError) supervisor_->await_cause(grace_period);
    supervisor_->report(reason);
  }

  /// Aborting a collective can let the peers' collectives end too, with wrong sums. So the peers
  /// first get time to learn of the failure, which makes their GPUs skip the update.
  void stop_collectives() {
    if (finished_ != enqueued_) pause_thread(period);
    handle_.abort();
    finished_ = enqueued_.load();
  }

  bool drain() noexcept {
    try {
      wait();
      return true;
    } catch (...) {
      return false;
    }
  }

  /// What the monitor thread remembers from one check to the next.
  struct MonitorState {
    LapTimer timer;
    Seconds unchanged{};
    std::uint64_t enqueued = 0;
  };

  /// Runs on the monitor thread. It calls CUDA only once the deadline has passed, because such a
  /// call can block behind the program's own, and would break the program's capture of a graph.
  void monitor(MonitorState& seen) {
    supervisor_->throw_if_failed();
    const Seconds lap = seen.timer.lap(4 * period);
    const std::uint64_t before = std::exchange(seen.enqueued, enqueued_);
    seen.unchanged = before == seen.enqueued ? seen.unchanged + lap : Seconds{};
    if (seen.enqueued == finished_) return;
    if (const ncclResult_t state = handle_.state(); is_error(state)) report(state);
    if (seen.unchanged - grace_period < supervisor_->busy_timeout()) return;
    use_gpu(gpu_);
    note_progress();
    if (finished_ < seen.enqueued) supervisor_->check_wait(seen.unchanged);
  }

  Supervisor* supervisor_;
  int gpu_;
  int exceptions_ = std::uncaught_exceptions();
  GpuEvent last_done_;
  std::atomic<std::uint64_t> enqueued_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  Memory warm_up_ = allocate_on_gpu(sizeof(int), gpu_);  // It is freed after the abort.
  NcclHandle handle_;
  std::optional<MonitorThread> monitor_;
};

}  // namespace ddp::detail
