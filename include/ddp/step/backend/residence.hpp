#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Throws, naming the tensor, if the model owns storage that the device's kernels cannot reach. A
/// buffer may always be on the host.
inline void require_reachable(const Backend& device, std::span<const TensorInfo> tensors) {
  const int own = device.space().gpu();
  for (const TensorInfo& tensor : tensors) {
    for (const std::span<const std::byte> part : {tensor.value, tensor.grad}) {
      if (part.empty() || (tensor.memory != nullptr && tensor.hook == nullptr)) continue;
      const int holder = device.gpu_of(part.data(), tensor.is_on_gpu);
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
inline void broadcast_buffers(World& world, Backend& backend, const ParameterTable& layout) {
  layout.for_each_buffer([&](const TensorInfo& known, const Tensor& now) {
    if (now.value.size() != known.value.size())
      throw_error("the buffer '", known.name, "' has changed its size since the trainer was built");
    if (now.value.empty()) return;
    if (backend.gpu_of(now.value.data(), now.is_on_gpu) == backend.space().gpu()) {
      backend.start({Exchange::Kind::broadcast, now.value});
    } else {
      copy_bytes(world.broadcast(now.value), now.value.data());
    }
  });
  backend.await_all();
}

}  // namespace ddp::detail
