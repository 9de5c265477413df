/// This header wraps the few parts of the CUDA runtime that the example needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>

#include <cuda_runtime_api.h>

namespace mlp {

inline void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error{cudaGetErrorString(result)};
}

template <class T>
using Owner = std::unique_ptr<T, cudaError_t (*)(void*)>;

template <class T>
Owner<T> on_device(std::int64_t count) {
  void* start = nullptr;
  check(cudaMalloc(&start, static_cast<std::size_t>(count) * sizeof(T)));
  return {static_cast<T*>(start), cudaFree};
}

/// Host memory that a stream can copy without blocking.
template <class T>
Owner<T> pinned(std::int64_t count) {
  void* start = nullptr;
  check(cudaHostAlloc(&start, static_cast<std::size_t>(count) * sizeof(T), cudaHostAllocDefault));
  return {static_cast<T*>(start), cudaFreeHost};
}

template <class T>
void copy(const Owner<T>& from, const Owner<T>& to, std::int64_t count, cudaStream_t stream) {
  check(cudaMemcpyAsync(to.get(), from.get(), static_cast<std::size_t>(count) * sizeof(T),
                        cudaMemcpyDefault, stream));
}

using StreamOwner = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
using EventOwner = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

inline StreamOwner make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

inline EventOwner make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return {event, cudaEventDestroy};
}

}  // namespace mlp
