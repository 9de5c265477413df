#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

inline constexpr const char* divergence_advice =
    "; after writing to the values, call trainer.values_changed() on all ranks";

/// Collective. Says which rank's copy of which tensor differs from the others', or is empty.
inline std::string describe_divergence(World& world, std::span<const TensorChecksum> tensors,
                                       std::int64_t steps) {
  using Checksums = std::vector<std::uint32_t>;
  Checksums own;
  own.reserve(tensors.size());
  for (const TensorChecksum& tensor : tensors) own.push_back(tensor.crc32c);
  const Checksums ranks = world.all_gather(crc_remainder(std::as_bytes(std::span{own})));

  // These are the lowest rank with the most common checksum, and the lowest with another.
  std::map<std::uint32_t, int> votes;
  for (const std::uint32_t checksum : ranks) ++votes[checksum];
  if (votes.size() == 1) return {};
  const auto most = std::max_element(ranks.begin(), ranks.end(),
                                     [&](auto a, auto b) { return votes[a] < votes[b]; });
  const auto usual = static_cast<int>(most - ranks.begin());
  const auto odd = static_cast<int>(
      std::find_if(ranks.begin(), ranks.end(), [&](auto other) { return other != *most; }) -
      ranks.begin());

  const Checksums right = world.broadcast(own, usual);
  const Checksums wrong = world.broadcast(own, odd);
  const auto first = std::mismatch(right.begin(), right.end(), wrong.begin()).first - right.begin();
  const Topology& topology = supervisor_of(world).topology();
  const std::string who =
      2 * votes[*most] <= world.size()
          ? concat(topology.describe(usual), " and ", topology.describe(odd), " have diverged")
          : concat(topology.describe(odd), " has diverged from ", votes[*most], " other ranks");
  return concat(who, " by step ", steps, ", first in ",
                Quoted{tensors[static_cast<std::size_t>(first)].name}, divergence_advice);
}

}  // namespace ddp::detail
