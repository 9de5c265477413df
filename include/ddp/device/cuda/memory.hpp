#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include <cuda_runtime_api.h>

#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/memory.hpp"

namespace ddp::detail {

/// Waits for all of the GPU's work. It fences each plain `cudaMemset` and `cudaMemcpy`, which may
/// return early and are not ordered with non-blocking streams.
inline void await_gpu() { check_cuda(cudaDeviceSynchronize(), "finish the GPU's work"); }

/// Returns null if no framework is in use, or if it has no room either.
inline std::shared_ptr<std::byte> allocate_from_framework(std::size_t bytes, int gpu) {
  const FrameworkAllocator allocate = framework_allocator();
  std::shared_ptr<std::byte> block = allocate != nullptr ? allocate(bytes, gpu) : nullptr;
  if (!block) return nullptr;
  // The framework orders a block's uses only on its own stream. So the GPU's work has to end before
  // the block is taken over, and again before it is given back.
  await_gpu();
  std::byte* start = block.get();
  return {start, [kept = std::move(block), gpu](std::byte* /*start*/) {
            cudaSetDevice(gpu);
            cudaDeviceSynchronize();
          }};
}

inline Memory allocate_on_gpu(std::size_t bytes, int gpu) {
  use_gpu(gpu);
  void* start = nullptr;
  const cudaError_t result = cudaMalloc(&start, bytes);
  std::shared_ptr<std::byte> block;
  if (result == cudaSuccess) {
    block = {static_cast<std::byte*>(start), DestroyWith<cudaFree>{}};
  } else if (result == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Otherwise the framework's next check would report it.
    block = allocate_from_framework(bytes, gpu);
  }
  if (!block) check_cuda(result, concat("allocate ", bytes, " bytes on GPU ", gpu));
  check_cuda(cudaMemset(block.get(), 0, bytes), "clear a GPU's memory");
  await_gpu();
  return {std::move(block), bytes};
}

inline void copy_with_gpu(std::span<const std::byte> from, void* to, int gpu) {
  use_gpu(gpu);
  await_gpu();
  check_cuda(cudaMemcpy(to, from.data(), from.size(), cudaMemcpyDefault), "copy a GPU's memory");
  await_gpu();
}

inline MemorySpace gpu_space(int gpu) { return {gpu, allocate_on_gpu, copy_with_gpu}; }

/// Returns zeroed host memory that kernels reach at the same address, for asynchronous copies.
inline Memory allocate_pinned(std::size_t bytes) {
  void* start = nullptr;
  check_cuda(cudaHostAlloc(&start, bytes, cudaHostAllocMapped), "allocate pinned memory");
  std::memset(start, 0, bytes);
  return {{static_cast<std::byte*>(start), DestroyWith<cudaFreeHost>{}}, bytes};
}

/// Returns the GPU that holds an address, or `MemorySpace::host`. Managed memory counts as being on
/// `own_gpu`.
inline int gpu_holding(const void* address, int own_gpu) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, address), "find where a tensor is");
  if (attributes.type == cudaMemoryTypeManaged) return own_gpu;
  return attributes.type == cudaMemoryTypeDevice ? attributes.device : MemorySpace::host;
}

}  // namespace ddp::detail
