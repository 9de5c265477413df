/// The compiled core. Define `DDP_SEPARATE_COMPILATION` for every file of a program, and include
/// this header in exactly one of them. For a program that trains on GPUs, nvcc must compile that
/// file. CMake's `ddp::compiled` and Bazel's `@ddp//:compiled` take the place of both steps.
#pragma once

#if !defined(DDP_SEPARATE_COMPILATION) || defined(DDP_HEADER_ONLY)
#error \
    "ddp: <ddp/src.hpp> needs DDP_SEPARATE_COMPILATION, defined before any include in every file."
#else

#include "ddp/checkpoint/impl/checkpoints.ipp"
#include "ddp/checkpoint/impl/export_weights.ipp"
#include "ddp/checkpoint/impl/import_weights.ipp"
#include "ddp/checkpoint/impl/live_state.ipp"
#include "ddp/checkpoint/impl/state_dict.ipp"
#include "ddp/data/impl/batch_controller.ipp"
#include "ddp/data/impl/loader.ipp"
#include "ddp/data/impl/mixture.ipp"
#include "ddp/data/impl/sampler.ipp"
#include "ddp/data/impl/token_dataset.ipp"
#include "ddp/detail/impl/clock.ipp"
#include "ddp/detail/impl/error.ipp"
#include "ddp/detail/impl/quoted.ipp"
#include "ddp/detail/impl/text.ipp"
#include "ddp/detail/impl/warn.ipp"
#include "ddp/device/cpu/impl/cpu.ipp"
#include "ddp/device/impl/memory.ipp"
#include "ddp/model/impl/framework_hook.ipp"
#include "ddp/model/impl/parameter.ipp"
#include "ddp/model/impl/partition.ipp"
#include "ddp/model/impl/selector.ipp"
#include "ddp/model/impl/shape.ipp"
#include "ddp/model/impl/shard_handle.ipp"
#include "ddp/model/impl/split.ipp"
#include "ddp/model/impl/tensor.ipp"
#include "ddp/policy/communicator/impl/host.ipp"
#include "ddp/policy/impl/buckets.ipp"
#include "ddp/policy/observer/impl/divergence.ipp"
#include "ddp/policy/observer/impl/metrics.ipp"
#include "ddp/policy/observer/impl/noise_scale.ipp"
#include "ddp/policy/observer/impl/progress.ipp"
#include "ddp/policy/observer/impl/stragglers.ipp"
#include "ddp/policy/observer/impl/trace.ipp"
#include "ddp/policy/optimizer/impl/adam.ipp"
#include "ddp/policy/pipelining/impl/concept.ipp"
#include "ddp/policy/pipelining/impl/schedules.ipp"
#include "ddp/step/impl/between_steps.ipp"
#include "ddp/step/impl/construction.ipp"
#include "ddp/step/impl/pipeline.ipp"
#include "ddp/step/impl/step.ipp"
#include "ddp/testing/impl/checks.ipp"
#include "ddp/transport/impl/shared_block.ipp"
#include "ddp/transport/impl/transport.ipp"
#include "ddp/transport/impl/vendor_support.ipp"
#include "ddp/world/impl/abort_state.ipp"
#include "ddp/world/impl/call.ipp"
#include "ddp/world/impl/collective_error.ipp"
#include "ddp/world/impl/control_plane.ipp"
#include "ddp/world/impl/elastic_context.ipp"
#include "ddp/world/impl/launch.ipp"
#include "ddp/world/impl/launch_threads.ipp"
#include "ddp/world/impl/mesh.ipp"
#include "ddp/world/impl/supervisor.ipp"
#include "ddp/world/impl/topology.ipp"
#include "ddp/world/impl/world.ipp"

#if defined(__CUDACC__)
#include "ddp/device/cuda/impl/cuda.ipp"
#include "ddp/impl/nccl.ipp"
#endif

#endif
