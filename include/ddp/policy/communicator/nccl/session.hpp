#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <thread>
#include <utility>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/memory.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/cuda/select_gpu.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/policy/communicator/nccl/bootstrap.hpp"
#include "ddp/policy/communicator/nccl/errors.hpp"
#include "ddp/policy/communicator/nccl/handle.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The life of an NCCL communicator within a job. An error of NCCL fails the job, and a failure of
/// the job aborts the communicator, always in that order.
///
/// A thread watches for both. The program may be blocked in CUDA behind a collective that will
/// never end, and only an abort can set it free.
class NcclSession {
 public:
  using Collective = FunctionRef<ncclResult_t(ncclComm_t)>;

  /// Collective.
  NcclSession(World& world, Seconds init_timeout)
      : supervisor_{&supervisor_of(world)}, gpu_{select_gpu(world)} {
    const ncclUniqueId id = agree_on_nccl_id(world);
    supervisor_->guard([&] {
      connect(id, init_timeout);
      monitor_ = start_helper_thread("ddp-nccl", [this] { watch(); });
    });
  }

  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;

  /// Every rank has enqueued the collectives that are left, so they end by themselves. To abort
  /// one without failing the job would hand the peers wrong sums.
  ~NcclSession() {
    const bool is_orderly = drain() && std::uncaught_exceptions() == exceptions_;
    stop_.set();
    monitor_.join();
    if (is_orderly) handle_.close();
  }

  [[nodiscard]] int gpu() const { return gpu_; }

  /// Returns when the collective is on `stream`, behind the earlier ones.
  void enqueue(cudaStream_t stream, Collective collective) {
    enqueue(stream, collective, [&](Seconds waited) { check(waited); });
  }

  void wait() {
    poll_until([&] { return last_done_.is_reached(); }, [&](Seconds waited) { check(waited); });
    note_progress();
    throw_if_failed();
  }

  /// Tells the thread if all is done, so that it need not ask CUDA.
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
  /// How long a vague account of a failure waits for a better one.
  static constexpr Seconds deference = std::chrono::seconds{1};

  static bool is_error(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  /// Peers connect only at their first collective, so one is part of the set-up.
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

  /// Until a call is complete, nothing may follow it: neither in NCCL nor on its stream.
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

  /// A broken connection is mostly a symptom. The watchdog gets time to name the rank that died.
  void report(ncclResult_t error) {
    const std::string reason = describe_nccl_failure(supervisor_->name(), error);
    if (error == ncclRemoteError || error == ncclSystemError) supervisor_->await_cause(deference);
    supervisor_->report(reason);
  }

  /// An aborted collective can let the peers' end too, with wrong sums. So they get time to hear
  /// of the failure first, which makes their GPUs skip the update.
  void stop_collectives() {
    if (finished_ != enqueued_) std::this_thread::sleep_for(period);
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

  /// It calls CUDA only once the deadline has passed, since such a call can block behind the
  /// program's own, and would break its capture of a graph.
  void watch() {
    std::array conditions{stop_.is_set(), supervisor_->abort_state().settled()};
    LapTimer timer;
    Seconds unchanged{};
    std::uint64_t seen = 0;
    try {
      for (; conditions.front().revents == 0; sleep_until_any(conditions, period)) {
        supervisor_->throw_if_failed();
        const Seconds lap = timer.lap(4 * period);
        const std::uint64_t before = std::exchange(seen, enqueued_);
        unchanged = before == seen ? unchanged + lap : Seconds{};
        if (seen == finished_) continue;
        if (const ncclResult_t state = handle_.state(); is_error(state)) report(state);
        if (unchanged - deference < supervisor_->busy_timeout()) continue;
        use_gpu(gpu_);
        note_progress();
        if (finished_ < seen) supervisor_->check_wait(unchanged);
      }
    } catch (...) {
      supervisor_->report(describe_current_exception(supervisor_->name()));
      stop_collectives();
    }
  }

  Supervisor* supervisor_;
  int gpu_;
  int exceptions_ = std::uncaught_exceptions();
  GpuEvent last_done_;
  std::atomic<std::uint64_t> enqueued_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  Memory warm_up_ = allocate_on_gpu(sizeof(int), gpu_);  // It is freed after the abort.
  NcclHandle handle_;
  Event stop_;
  std::thread monitor_;
};

}  // namespace ddp::detail
