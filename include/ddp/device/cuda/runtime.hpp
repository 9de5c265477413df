/// Wraps the CUDA runtime in RAII types and exceptions.
#pragma once

#include <chrono>
#include <memory>
#include <string_view>

#include <cuda_runtime_api.h>

#include "ddp/error.hpp"

namespace ddp::detail {

/// Throws "cannot <action>: <CUDA's reason>".
inline void check_cuda(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the program's next check would report it again.
  throw_error("cannot ", action, ": ", cudaGetErrorString(result), " (", cudaGetErrorName(result),
              ")");
}

inline int current_gpu() {
  int gpu = 0;
  check_cuda(cudaGetDevice(&gpu), "find the current GPU");
  return gpu;
}

/// Makes a GPU current on this thread. Each thread starts on GPU 0, and a rank has one GPU, so the
/// earlier one is not restored: that would make a context on another rank's GPU.
inline void use_gpu(int gpu) { check_cuda(cudaSetDevice(gpu), "select the rank's GPU"); }

template <auto destroy>
struct DestroyWith {
  void operator()(auto* handle) const { destroy(handle); }
};

/// A point in a stream's work. One that was never recorded counts as reached.
class GpuEvent {
 public:
  GpuEvent() : GpuEvent{cudaEventDisableTiming} {}

  explicit GpuEvent(unsigned flags) {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, flags), "create a CUDA event");
    event_.reset(event);
  }

  void record(cudaStream_t stream) const {
    check_cuda(cudaEventRecord(event_.get(), stream), "record an event on a CUDA stream");
  }

  /// Makes later work on `stream` wait for the point that was recorded last.
  void precede(cudaStream_t stream) const {
    check_cuda(cudaStreamWaitEvent(stream, event_.get(), 0), "make a CUDA stream wait");
  }

  /// Polls the event, and returns CUDA's status.
  [[nodiscard]] cudaError_t query() const { return cudaEventQuery(event_.get()); }

  /// Polls the event. Throws if any kernel has failed, including the program's own.
  [[nodiscard]] bool is_reached() const {
    const cudaError_t result = query();
    if (result == cudaErrorNotReady) return false;
    check_cuda(result, "finish the GPU's work");
    return true;
  }

  /// Returns the time between two events. Both must have been reached, and have timing enabled.
  [[nodiscard]] std::chrono::duration<double, std::milli> since(const GpuEvent& earlier) const {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()),
               "time the GPU's work");
    return std::chrono::duration<double, std::milli>{milliseconds};
  }

 private:
  std::unique_ptr<CUevent_st, DestroyWith<cudaEventDestroy>> event_;
};

using OwnedStream = std::unique_ptr<CUstream_st, DestroyWith<cudaStreamDestroy>>;

/// Creates a stream of the highest priority that does not synchronize with the default stream.
inline OwnedStream make_urgent_stream() {
  int lowest = 0;
  int highest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the streams' priorities");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
             "create a CUDA stream");
  return OwnedStream{stream};
}

/// Throws for a per-thread default stream, since several threads enqueue work for one rank.
inline void require_shared_by_threads(cudaStream_t stream) {
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
  if (stream == nullptr) stream = cudaStreamPerThread;
#endif
  if (stream == cudaStreamPerThread) {
    throw_error(
        "a per-thread default stream will not do; create a stream, and pass ddp::Stream{s}");
  }
}

}  // namespace ddp::detail
