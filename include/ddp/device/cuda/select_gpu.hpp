#pragma once

#include <bit>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

#include "ddp/device/cuda/gpu_assignment.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/gpu_choice.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

inline int visible_gpus() {
  int count = 0;  // CUDA leaves it unwritten when it fails.
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    check_cuda(result, "use a GPU, since there is no NVIDIA driver or it is too old");
  }
  if (result == cudaErrorInitializationError) {
    check_cuda(result, "start CUDA, perhaps because the program used it before ddp::launch");
  }
  check_cuda(result, "find a GPU");
  return count;
}

inline GpuRequest own_gpu_request(const Supervisor& supervisor) {
  GpuRequest request{std::vector<GpuUuid>(static_cast<std::size_t>(visible_gpus())),
                     supervisor.gpu().number()};
  for (int gpu = 0; GpuUuid & uuid : request.visible) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, gpu++), "read a GPU's properties");
    uuid = std::bit_cast<GpuUuid>(properties.uuid);
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): NCCL reads it in the same way.
  if (const char* host_id = std::getenv("NCCL_HOSTID")) request.host_id = host_id;

  const Supervisor& job = supervisor.job();
  if (request.required != GpuChoice::none || &supervisor == &job || request.visible.size() == 1)
    return request;
  // This call is collective only within a group, so it cannot learn which GPUs the other groups
  // take. The nth rank of the job on this host takes GPU n, which no other group can choose.
  const Topology& topology = job.topology();
  request.required = job.elastic() != nullptr ? job.elastic()->local_slot
                                              : topology.count_on_host(job.rank(), job.rank());
  if (request.required >= std::ssize(request.visible)) {
    throw CommonError{
        too_few_gpus(request.visible.size(), topology.count_on_host(job.rank(), job.size()))};
  }
  return request;
}

}  // namespace detail

/// Makes this rank's GPU current on this thread, and returns its number. It is collective. Call it
/// before allocating device memory or creating streams.
///
/// Ranks that see the same GPUs take them in the order of their ranks, also if they run in separate
/// containers. Neither a split nor a regrouping changes a rank's GPU. Every rank throws if there is
/// no driver, or if two ranks would share a GPU.
inline int select_gpu(World& world) {
  const detail::Supervisor& supervisor = detail::supervisor_of(world);
  const detail::Call call{.name = "select_gpu"};
  const detail::GpuRequest own =
      detail::run_on_all_ranks(world, call, [&] { return detail::own_gpu_request(supervisor); });

  const auto visible = world.all_gather(own.visible);
  const auto required = world.all_gather(own.required);
  const auto host_ids = world.all_gather(own.host_id);
  std::vector<detail::GpuRequest> requests;
  requests.reserve(visible.size());
  for (std::size_t rank = 0; rank < visible.size(); ++rank)
    requests.push_back({visible[rank], required[rank], host_ids[rank]});

  return detail::run_on_all_ranks(world, call, [&] {
    const int gpu = detail::assign_gpus(requests)[static_cast<std::size_t>(world.rank())];
    detail::use_gpu(gpu);
    supervisor.gpu().set(gpu, detail::use_gpu);
    return gpu;
  });
}

}  // namespace ddp
