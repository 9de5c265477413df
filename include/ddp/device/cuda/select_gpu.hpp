#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

#include "ddp/device/cuda/runtime.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/together.hpp"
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

inline std::string too_few_gpus(int gpus, int ranks) {
  return concat("each of the ", ranks, " ranks on this machine needs a GPU of its own, but ", gpus,
                gpus == 1 ? " is" : " are",
                " visible; start fewer ranks, or check CUDA_VISIBLE_DEVICES");
}

}  // namespace detail

/// Collective. Makes this rank's GPU current on this thread, and returns its number. Call it before
/// allocating device memory or creating streams.
///
/// That is GPU `local_rank()`, or the only one that the rank sees, as under a scheduler that shows
/// each rank its own. Neither a split nor a regrouping changes it. Every rank throws if there is no
/// driver, or if two ranks would share a GPU.
inline int select_gpu(World& world) {
  const detail::Call call{.name = "select_gpu"};
  const detail::Supervisor& job = detail::supervisor_of(world).job();
  using Identity = std::array<char, sizeof(cudaUUID_t)>;
  const std::vector<Identity> gpus = world.all_gather(detail::make_together(world, call, [&] {
    const int visible = detail::visible_gpus();
    if (visible != 1 && visible < job.local_size()) {
      throw detail::CommonError{detail::too_few_gpus(visible, job.local_size())};
    }
    const int seat = job.tenure() != nullptr ? job.tenure()->seat : job.local_rank();
    const int gpu = visible == 1 ? 0 : seat;
    detail::use_gpu(gpu);
    cudaDeviceProp properties{};
    detail::check_cuda(cudaGetDeviceProperties(&properties, gpu), "read a GPU's properties");
    return std::bit_cast<Identity>(properties.uuid);
  }));
  const bool is_shared =
      std::count(gpus.begin(), gpus.end(), gpus[static_cast<std::size_t>(world.rank())]) > 1;
  detail::throw_if_any_complains(world, call,
                                 is_shared ? detail::too_few_gpus(1, job.local_size()) : "");
  return detail::current_gpu();
}

}  // namespace ddp
