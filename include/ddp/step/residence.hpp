#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/device/memory_space.hpp"
#include "ddp/error.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/step/backend.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Throws, naming the tensor, if the model owns storage that the device's kernels cannot reach. A
/// buffer may always be on the host.
inline void require_reachable(const Backend& device, std::span<const Descriptor> tensors) {
  const int own = device.space().gpu();
  for (const Descriptor& tensor : tensors) {
    for (const std::span<const std::byte> part : {tensor.value, tensor.grad}) {
      if (part.empty() || tensor.movable != nullptr) continue;
      const int holder = device.gpu_of(part.data(), tensor.is_device_span);
      if (holder == own || (holder == MemorySpace::host && !tensor.is_trained)) continue;
      if (own == MemorySpace::host) {
        throw_error("'", tensor.name,
                    "' is on a GPU, but the communicator works on the host; use ddp::Nccl");
      }
      if (holder == MemorySpace::host) {
        throw_error("'", tensor.name,
                    "' or its gradient is on the host, but the communicator works on a GPU; use "
                    "device memory or a ddp::Parameter");
      }
      throw_error("'", tensor.name, "' is on GPU ", holder, ", but this rank's is GPU ", own,
                  "; call ddp::select_gpu(world) before allocating");
    }
  }
}

/// Collective. All ranks take rank 0's. A buffer that is not on the device goes through the world.
inline void broadcast_buffers(World& world, Backend& backend, std::span<const Descriptor> tensors) {
  for (const Descriptor& tensor : tensors) {
    if (tensor.is_trained || tensor.value.empty()) continue;
    if (backend.gpu_of(tensor.value.data(), tensor.is_device_span) == backend.space().gpu()) {
      backend.start({Exchange::Kind::broadcast, tensor.value});
    } else {
      copy_bytes(world.broadcast(tensor.value), tensor.value.data());
    }
  }
  backend.await_all();
}

}  // namespace ddp::detail
