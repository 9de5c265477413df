#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/child_process.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/device/cuda/runtime.hpp"

namespace ddp::detail {

/// Makes `exit` wait until `ended` is set, since the exit handlers of NCCL and CUDA must not run
/// while a thread is inside them. Handlers run in reverse order, so this one comes before theirs.
/// If the wait is in vain, the process ends with its status, but without the remaining handlers.
inline void delay_exit_until(std::shared_ptr<const Event> ended) {
  using Argument = std::shared_ptr<const Event>;
  const auto handler = [](int status, void* argument) {
    const std::unique_ptr<Argument> event{static_cast<Argument*>(argument)};
    if ((*event)->wait(std::chrono::seconds{5})) return;
    flush_output();
    ::_exit(status);
  };
  ::on_exit(handler, new Argument{std::move(ended)});
}

/// Owns an `ncclComm_t`, and lets one thread at a time into NCCL with it. It is non-blocking, so a
/// call may answer `ncclInProgress`; then ask for the `state` until that is something else.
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

  /// After an `abort`, which frees the communicator, every call is an invalid usage.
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

  /// Stops the collectives that are running. They leave any numbers in their arrays.
  void abort() { release(ncclCommAbort); }

  /// The orderly end.
  void close() {
    ncclResult_t result =
        call([](ncclComm_t communicator) { return ncclCommFinalize(communicator); });
    if (result == ncclSuccess) result = state();
    for (const Stopwatch watch; result == ncclInProgress && watch.elapsed() < patience;
         result = state()) {
      std::this_thread::sleep_for(std::chrono::microseconds{100});
    }
    release(result == ncclSuccess ? ncclCommDestroy : ncclCommAbort);
  }

 private:
  /// Finalizing, destroying and aborting can each wait for the peers to do so too.
  static constexpr Seconds patience = std::chrono::seconds{1};

  /// If `end` takes too long, it goes on in the background.
  void release(ncclResult_t (*end)(ncclComm_t)) noexcept {
    const std::lock_guard lock{mutex_};
    ncclComm_t communicator = std::exchange(communicator_, nullptr);
    if (communicator == nullptr) return;
    std::shared_ptr<Event> ended;
    std::thread ending;
    try {
      ended = std::make_shared<Event>();
      ending = start_helper_thread("ddp-nccl-end", [=, gpu = gpu_] {
        // An abort selects the GPU itself, after it has stopped the kernels that could block this.
        if (end != ncclCommAbort) cudaSetDevice(gpu);
        end(communicator);
        ended->set();
      });
    } catch (...) {
      end(communicator);  // No thread could be started.
      return;
    }
    if (ended->wait(patience)) return ending.join();
    ending.detach();
    delay_exit_until(std::move(ended));
  }

  int gpu_ = 0;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace ddp::detail
