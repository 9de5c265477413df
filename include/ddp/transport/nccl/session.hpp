#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/memory.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/cuda/select_gpu.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/transport/vendor_support.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/collective_order.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Owns an `ncclComm_t`, and lets one thread at a time call NCCL with it. The communicator is
/// non-blocking, so a call may return `ncclInProgress`. The caller must then poll `state`.
class NcclHandle {
 public:
  NcclHandle() = default;
  NcclHandle(const NcclHandle&) = delete;
  NcclHandle& operator=(const NcclHandle&) = delete;
  ~NcclHandle() { abort(); }

  ncclResult_t open(const ncclUniqueId& id, int rank, int ranks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // Only then can a call that is stuck be aborted.
    const std::lock_guard lock{mutex_};
    gpu_ = current_gpu();
    return ncclCommInitRankConfig(&communicator_, ranks, id, rank, &config);
  }

  /// Returns `ncclInvalidUsage` after an `abort`, which has freed the communicator.
  ncclResult_t call(FunctionRef<ncclResult_t(ncclComm_t)> function) {
    const std::lock_guard lock{mutex_};
    return communicator_ != nullptr ? function(communicator_) : ncclInvalidUsage;
  }

  /// Polls the communicator. Success means that the last call has reached its stream, and that
  /// nothing has failed yet.
  ncclResult_t state() {
    return call([](ncclComm_t communicator) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t result = ncclCommGetAsyncError(communicator, &state);
      return result == ncclSuccess ? state : result;
    });
  }

  /// Stops the collectives that are running, and leaves their arrays with unspecified values.
  void abort() { release(ncclCommAbort); }

  /// Finalizes and destroys the communicator, or aborts it if that fails.
  void close() {
    ncclResult_t result =
        call([](ncclComm_t communicator) { return ncclCommFinalize(communicator); });
    if (result == ncclSuccess) result = state();
    for (const Stopwatch watch; result == ncclInProgress && watch.elapsed() < time_limit;
         result = state()) {
      pause_thread(std::chrono::microseconds{100});
    }
    release(result == ncclSuccess ? ncclCommDestroy : ncclCommAbort);
  }

 private:
  /// Finalizing, destroying and aborting can each wait for the peers to do so too.
  static constexpr Seconds time_limit = std::chrono::seconds{1};

  /// Frees the communicator with `end`, which goes on in the background if it takes too long.
  void release(ncclResult_t (*end)(ncclComm_t)) noexcept {
    const std::lock_guard lock{mutex_};
    ncclComm_t communicator = std::exchange(communicator_, nullptr);
    if (communicator == nullptr) return;
    const auto task = [=, gpu = gpu_] {
      // An abort selects the GPU itself, after it has stopped the kernels that could block this.
      if (end != ncclCommAbort) cudaSetDevice(gpu);
      end(communicator);
    };
    if (!run_with_time_limit("ddp-nccl-end", time_limit, task)) end(communicator);
  }

  int gpu_ = 0;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
};

/// Describes an error. Call it right after the failed call, because NCCL keeps one last message for
/// the process.
inline std::string describe_nccl_error(ncclResult_t result) {
  const std::string details = ncclGetLastError(nullptr);
  return concat("NCCL: ", ncclGetErrorString(result), details.empty() ? "" : ": ", details);
}

/// Describes the job's failure after NCCL has given `rank` an error, with advice if there is any.
inline std::string describe_nccl_failure(std::string_view rank, ncclResult_t result) {
  const std::string error = describe_nccl_error(result);
  const auto mentions = [&](std::string_view part) {
    return error.find(part) != std::string::npos;
  };
  // The rank that gets this error is usually healthy.
  if (result == ncclRemoteError)
    return concat("the network or a peer has failed, as seen from ", rank, ": ", error);

  std::string_view advice;
  if (mentions("invalid device ordinal")) {
    advice =
        ". This happens when the ranks of a machine cannot reach each other's GPUs, as under srun "
        "--gpus-per-task; use --gpus-per-node instead";
  } else if (mentions("/dev/shm")) {
    advice = ". /dev/shm may be too small; in Docker, pass --shm-size=1g or more";
  }
  return concat(rank, " failed: ", error, advice);
}

/// Older versions keep a non-blocking call's state in the calling thread's storage, which breaks
/// when a thread has two communicators, or ends before its communicator does.
inline constexpr int oldest_nccl = NCCL_VERSION(2, 27, 0);
static_assert(NCCL_VERSION_CODE >= oldest_nccl, "ddp: Nccl needs NCCL 2.27 or newer.");

/// Collective. Returns a new id for a communicator. Throws unless all ranks run one NCCL version.
inline ncclUniqueId agree_on_nccl_id(World& world) {
  const Call call{.name = "Nccl"};
  const auto check = [](ncclResult_t result) {
    if (result != ncclSuccess) throw_error(describe_nccl_error(result));
  };
  int version = 0;
  // The id is kept as bytes, since nvcc 13.0 crashes on a `std::optional` of an unnamed struct.
  using Id = std::array<char, sizeof(ncclUniqueId)>;
  const Id id = run_on_all_ranks(world, call, [&] {
    check(ncclGetVersion(&version));
    if (version < oldest_nccl) {
      throw_error("ddp needs NCCL 2.27 or newer, but the program has loaded version ", version);
    }
    ncclUniqueId made{};
    if (world.rank() == 0) check(ncclGetUniqueId(&made));
    return std::bit_cast<Id>(made);
  });
  require_same_text(world, call, concat("NCCL version ", version));
  return std::bit_cast<ncclUniqueId>(world.broadcast(id));
}

/// Ties an NCCL communicator to a job. An error of NCCL fails the job, and a failure of the job
/// aborts the communicator, always in that order.
///
/// A thread monitors both, because the program may be blocked in CUDA behind a collective that will
/// never end, and only an abort can release it.
class NcclSession {
 public:
  using Collective = FunctionRef<ncclResult_t(ncclComm_t)>;

  /// Collective. Selects the GPU, connects the ranks and starts the monitor thread.
  NcclSession(World& world, Seconds init_timeout)
      : supervisor_{&supervisor_of(world)}, gpu_{select_gpu(world)} {
    const ncclUniqueId id = agree_on_nccl_id(world);
    supervisor_->guard([&] {
      connect(id, init_timeout);
      monitor_.emplace(
          "ddp-nccl", *supervisor_, period,
          [this, seen = MonitorState{}]() mutable { monitor(seen); },
          [this] { stop_collectives(); });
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

  /// Returns when the call is enqueued on `stream`, ordered after this communicator's earlier ones.
  void enqueue(cudaStream_t stream, Collective collective) {
    enqueue(stream, collective, [&](Seconds waited) { check(waited); });
  }

  /// Does the same, after all collectives that this rank has started on any communicator.
  void enqueue_in_order(cudaStream_t stream, Collective collective) {
    CollectiveOrder& order = supervisor_->collective_order();
    poll_until([&] { return order.is_launched(); }, [&](Seconds waited) { check(waited); });
    use_gpu(gpu_);
    require_shared_by_threads(stream);
    const std::shared_ptr<const void> last = order.exchange_event(last_done_);
    if (last && last != last_done_) static_cast<const GpuEvent*>(last.get())->precede(stream);
    enqueue(stream, collective);
  }

  void wait() {
    poll_until([&] { return last_done_->is_reached(); }, [&](Seconds waited) { check(waited); });
    note_progress();
    throw_if_failed();
  }

  /// Records whether all collectives are done, so that the monitor thread need not ask CUDA.
  void note_progress() {
    const std::uint64_t enqueued = enqueued_;
    if (finished_ != enqueued && last_done_->query() != cudaErrorNotReady) finished_ = enqueued;
  }

  void throw_if_failed() {
    if (const ncclResult_t state = handle_.state(); is_error(state)) report(state);
    if (supervisor_->abort_state().is_aborted()) stop_collectives();
    supervisor_->throw_if_failed();
  }

  void abort() {
    supervisor_->report(concat(supervisor_->name(), " aborted its NCCL communicator"));
    stop_collectives();
  }

 private:
  using Check = FunctionRef<void(Seconds)>;

  static constexpr Seconds period = std::chrono::milliseconds{50};
  /// A vague error is held back this long, in case a more precise cause is reported.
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
    poll_until([&] { return last_done_->is_reached(); }, check_deadline);
  }

  void enqueue(cudaStream_t stream, Collective collective, Check check_wait) {
    use_gpu(gpu_);
    require_shared_by_threads(stream);
    last_done_->precede(stream);
    complete(handle_.call(collective), check_wait);
    last_done_->record(stream);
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

  /// Fails the job. A broken connection usually means that a peer has died, so this first gives the
  /// watchdog time to identify that rank.
  void report(ncclResult_t error) {
    const std::string reason = describe_nccl_failure(supervisor_->name(), error);
    if (error == ncclRemoteError || error == ncclSystemError)
      supervisor_->await_cause(grace_period);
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
  std::shared_ptr<GpuEvent> last_done_ = std::make_shared<GpuEvent>();
  std::atomic<std::uint64_t> enqueued_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  Memory warm_up_ = allocate_on_gpu(sizeof(int), gpu_);  // It is freed after the abort.
  NcclHandle handle_;
  std::optional<MonitorThread> monitor_;
};

}  // namespace ddp::detail
