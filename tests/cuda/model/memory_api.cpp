// libcudart's calls on memory. Each is as asynchronous as CUDA's documentation allows.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/machine.hpp"

namespace cuda_model {
namespace {

bool& refuses_next() {
  thread_local bool refuses = false;
  return refuses;
}

cudaError_t allocate(void** start, std::size_t bytes, int owner) {
  constexpr std::size_t capacity = std::size_t{1} << 30U;
  if (std::exchange(refuses_next(), false) || bytes > capacity) return cudaErrorMemoryAllocation;
  ++counts().allocations;
  counts().bytes += static_cast<std::int64_t>(bytes);
  counts().peak_bytes = std::max(counts().peak_bytes, counts().bytes);
  *start = Machine::Lock {
  } -> memory.allocate(bytes, owner);
  return cudaSuccess;
}

cudaError_t release(void* start, bool is_pinned) {
  if (start == nullptr) return cudaSuccess;
  Machine::Lock machine;
  const int owner = machine->memory.owner_of(start).value_or(AddressSpace::pinned);
  machine.wait_for(machine->streams.mark_gpu(owner >= 0 ? owner : Machine::current_gpu()));
  counts().bytes -= static_cast<std::int64_t>(machine->memory.release(start, is_pinned));
  return cudaSuccess;
}

/// A pageable source is read at once, and the host waits for a pageable destination.
cudaError_t copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                 cudaStream_t stream, bool is_async) {
  if (bytes == 0) return cudaSuccess;
  Machine::Lock machine;
  AddressSpace& memory = machine->memory;
  const std::optional<int> source = memory.owner_of(from);
  const std::optional<int> destination = memory.owner_of(to);
  const bool from_gpu = source.value_or(-1) >= 0;
  const bool to_gpu = destination.value_or(-1) >= 0;
  if (kind != cudaMemcpyDefault && kind != (from_gpu ? 2 : 0) + (to_gpu ? 1 : 0)) {
    fault("a copy's direction is not that of its addresses");
  }

  const auto* first = static_cast<const std::byte*>(from);
  const std::vector staged(first, source ? first : first + bytes);
  machine->enqueue(stream,
                   {"a copy", [=, &memory](const Actor& actor) {
                      std::memmove(
                          destination ? memory.reach(to, bytes, Access::write, actor) : to,
                          source ? memory.reach(from, bytes, Access::read, actor) : staged.data(),
                          bytes);
                    }});
  const bool involves_pinned =
      source == AddressSpace::pinned || destination == AddressSpace::pinned;
  if (!destination || (!is_async && involves_pinned))
    machine.wait_for(machine->stream(stream).clock);
  return cudaSuccess;
}

}  // namespace

void refuse_next_allocation() { refuses_next() = true; }

}  // namespace cuda_model

using cuda_model::AddressSpace;
using cuda_model::Machine;

// NOLINTBEGIN(*-declaration-parameter-name)

cudaError_t cudaMalloc(void** start, std::size_t bytes) {
  return cuda_model::allocate(start, bytes, Machine::current_gpu());
}

cudaError_t cudaHostAlloc(void** start, std::size_t bytes, unsigned /*flags*/) {
  return cuda_model::allocate(start, bytes, AddressSpace::pinned);
}

cudaError_t cudaFree(void* start) { return cuda_model::release(start, false); }
cudaError_t cudaFreeHost(void* start) { return cuda_model::release(start, true); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const std::optional<int> owner = Machine::Lock {
  } -> memory.owner_of(address);
  *attributes = {};
  if (!owner) return cudaSuccess;
  attributes->type = *owner == AddressSpace::pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = std::max(*owner, 0);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return cuda_model::copy(to, from, bytes, kind, nullptr, false);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cuda_model::copy(to, from, bytes, kind, stream, true);
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const Machine::Lock machine;
  machine->enqueue(stream,
                   {"a memset", [=, &memory = machine->memory](const cuda_model::Actor& actor) {
                      std::memset(memory.reach(to, bytes, cuda_model::Access::write, actor), value,
                                  bytes);
                    }});
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, std::size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

// NOLINTEND(*-declaration-parameter-name)
