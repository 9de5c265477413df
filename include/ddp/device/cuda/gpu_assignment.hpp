/// Decides which rank gets which GPU. Every rank computes the same answer from the same requests.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/text.hpp"
#include "ddp/world/gpu_choice.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Identifies a GPU in every process, whatever its number is there.
using GpuUuid = std::array<char, 16>;

struct GpuRequest {
  /// It lists the GPUs that the rank sees, indexed by their numbers. There is at least one.
  std::vector<GpuUuid> visible;
  /// The rank must get the GPU with this number, unless it is `none`.
  int required = GpuChoice::none;
  /// This is the rank's `NCCL_HOSTID`. NCCL lets ranks share a GPU only if theirs differ.
  std::string host_id{};
};

inline std::string too_few_gpus(std::size_t gpus, std::ptrdiff_t ranks) {
  return concat("each of the ", ranks, " ranks on this machine needs a GPU of its own, but ", gpus,
                gpus == 1 ? " is" : " are",
                " visible; start fewer ranks, or check CUDA_VISIBLE_DEVICES");
}

/// Returns the number of each rank's GPU: the first that it sees and that no other rank has. Ranks
/// with fewer choices choose first, and otherwise the lower rank does.
inline std::vector<int> assign_gpus(const std::vector<GpuRequest>& requests) {
  std::vector<std::pair<std::size_t, std::size_t>> order;
  order.reserve(requests.size());
  for (const GpuRequest& request : requests)
    order.emplace_back(request.required != GpuChoice::none ? 0 : request.visible.size(),
                       order.size());
  std::sort(order.begin(), order.end());

  std::map<GpuUuid, std::vector<std::string>> host_ids_on;
  std::vector<int> numbers(requests.size());
  for (const auto& [choices, rank] : order) {
    const GpuRequest& request = requests[rank];
    const auto gpu = request.required != GpuChoice::none
                         ? request.visible.begin() + request.required
                         : std::min_element(request.visible.begin(), request.visible.end(),
                                            [&](const GpuUuid& a, const GpuUuid& b) {
                                              return host_ids_on[a].size() < host_ids_on[b].size();
                                            });
    std::vector<std::string>& users = host_ids_on[*gpu];
    if (std::find(users.begin(), users.end(), request.host_id) != users.end()) {
      const auto sees_it = [&](const GpuRequest& other) {
        return std::find(other.visible.begin(), other.visible.end(), *gpu) != other.visible.end();
      };
      const std::ptrdiff_t competing_ranks =
          std::count_if(requests.begin(), requests.end(), sees_it);
      if (std::cmp_greater(competing_ranks, request.visible.size()))
        throw CommonError{too_few_gpus(request.visible.size(), competing_ranks)};
      throw CommonError{
          "two ranks would share a GPU; show all ranks of a machine the same GPUs, and call "
          "ddp::select_gpu on the whole world before a group of it uses one"};
    }
    users.push_back(request.host_id);
    numbers[rank] = static_cast<int>(gpu - request.visible.begin());
  }
  return numbers;
}

}  // namespace ddp::detail
