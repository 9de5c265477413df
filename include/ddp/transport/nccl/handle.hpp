#pragma once

#include <chrono>
#include <mutex>
#include <utility>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "ddp/transport/vendor_support.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/cuda/runtime.hpp"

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

  /// Success means that the last call has reached its stream, and that nothing has failed yet.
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

}  // namespace ddp::detail
