#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/trainer_setup.hpp"

namespace ddp::detail {

/// Gives each tensor of a `TensorOptimizer` one owner, which keeps its state and updates it.
///
/// The tensors are updated in rounds, in each of which all ranks work at once. The largest are
/// dealt first, each to the rank with the least work in the round, so the ranks finish together.
class TensorOwners {
 public:
  /// A tensor's place among those that its owner updates in one round.
  struct Place {
    std::size_t tensor = 0;
    int owner = 0;
    std::int64_t offset = 0;
  };

  struct Round {
    std::vector<Place> places;
    /// The most elements that any rank has in this round, with padding.
    std::int64_t size = 0;
  };

  TensorOwners(std::span<const TensorInfo> tensors, std::span<const OptimizerKernels> optimizers,
               int ranks)
      : owners_(tensors.size()) {
    std::vector<std::pair<std::int64_t, std::size_t>> by_size;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::int64_t size = round_up(tensors[i].largest_part(), granule);
      if (tensors[i].is_trained && optimizers[tensors[i].group].sees_whole_tensors && size > 0)
        by_size.emplace_back(-size, i);
    }
    std::sort(by_size.begin(), by_size.end());

    // Small tensors share a round, up to this many elements for each rank.
    std::int64_t round_size = std::int64_t{1} << 20U;
    // A round has room for a split tensor for each rank of a tensor group, which work at once too.
    for (const auto& [negated, tensor] : by_size)
      round_size = std::max(round_size, -negated * tensors[tensor].partition.ranks);
    // Each rank has its elements in this round, and then those in all rounds, which break ties.
    std::vector<std::pair<std::int64_t, std::int64_t>> loads(static_cast<std::size_t>(ranks));
    for (const auto& [negated, tensor] : by_size) {
      const std::int64_t size = -negated;
      if (rounds_.empty() ||
          std::min_element(loads.begin(), loads.end())->first + size > round_size) {
        rounds_.emplace_back();
        for (auto& load : loads) load.first = 0;
      }
      const auto least = std::min_element(loads.begin(), loads.end());
      owners_[tensor] = static_cast<int>(least - loads.begin());
      rounds_.back().places.push_back({tensor, owners_[tensor], least->first});
      *least = {least->first + size, least->second + size};
      rounds_.back().size = std::max(rounds_.back().size, least->first);
    }
  }

  [[nodiscard]] int owner_of(std::size_t tensor) const { return owners_[tensor]; }
  [[nodiscard]] std::span<const Round> rounds() const { return rounds_; }

 private:
  std::vector<int> owners_;
  std::vector<Round> rounds_;
};

}  // namespace ddp::detail
