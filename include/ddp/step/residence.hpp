#pragma once

#include <cstddef>
#include <span>

#include "ddp/device/concept.hpp"
#include "ddp/device/memory_space.hpp"
#include "ddp/error.hpp"
#include "ddp/model/layout.hpp"

namespace ddp::detail {

/// Throws, naming the tensor, if the model owns storage that the device's kernels cannot reach. A
/// buffer may always be on the host.
template <Device D>
void require_reachable(const D& device, std::span<const Descriptor> tensors) {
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

}  // namespace ddp::detail
