#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "ddp/device/backend.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/trainer_setup.hpp"

namespace ddp::detail {

/// Throws, naming the tensor, if the model does not suit the precision or the stage of ZeRO.
inline void require_suitable(std::span<const TensorInfo> tensors, const TrainerSetup& setup) {
  for (const OptimizerKernels& optimizer : setup.optimizers) {
    for (const std::string_view name : optimizer.state_names) {
      if (setup.average_decay && name == "ema")
        throw_error(
            "with ddp::Ema, an optimizer cannot name a state 'ema', as checkpoints name the "
            "average");
    }
  }
  const DataType type = setup.formats.front().value;
  for (const TensorInfo& tensor : tensors) {
    if (!tensor.is_trained) continue;
    if (tensor.type != type && tensor.type != setup.formats.back().value) {
      throw_error("'", tensor.name, "' holds ", tensor.type,
                  ", but the trainer's precision is for ", type,
                  "; use ddp::Fp32 for float, ddp::Fp64 for double, ddp::Bf16 for bfloat16 or "
                  "ddp::Fp16 for float16");
    }
    if (setup.stage.shards_gradients && tensor.memory == nullptr) {
      throw_error("'", tensor.name,
                  "' is in storage that the model owns, but ddp::Zero2 and ddp::Zero3 need a "
                  "ddp::Parameter");
    }
    if (setup.optimizers[tensor.group].is_frameworks &&
        (tensor.hook == nullptr || tensor.options != ParameterOptions{})) {
      throw_error("'", tensor.name,
                  "' has a torch::optim optimizer, so it must be in a ddp::TorchModel, "
                  "without parameter_options; use that optimizer's parameter groups");
    }
  }
}

/// Throws, naming the tensor, if the model owns storage that the device's kernels cannot reach. A
/// buffer may always be on the host.
inline void require_reachable(std::span<const TensorInfo> tensors, const Backend& backend) {
  const int own = backend.space().gpu();
  for (const TensorInfo& tensor : tensors) {
    for (const std::span<const std::byte> part : {tensor.value, tensor.grad}) {
      if (part.empty() || (tensor.memory != nullptr && tensor.hook == nullptr)) continue;
      const int holder = backend.gpu_of(part.data(), tensor.is_on_gpu);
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
