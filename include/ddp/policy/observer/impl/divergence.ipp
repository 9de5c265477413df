#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/policy/observer/divergence.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

DDP_DECL void require_equal_checksums(World& world, std::span<const TensorChecksum> tensors,
                                      std::int64_t steps) {
  using Checksums = std::vector<std::uint32_t>;
  Checksums own;
  own.reserve(tensors.size());
  for (const TensorChecksum& tensor : tensors) own.push_back(tensor.crc32c);
  const Checksums ranks = world.all_gather(crc_remainder(std::as_bytes(std::span{own})));

  // These are the lowest rank with the most common checksum, and the lowest with another.
  std::map<std::uint32_t, int> votes;
  for (const std::uint32_t checksum : ranks) ++votes[checksum];
  if (votes.size() == 1) return;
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
  throw CommonError{concat(who, " by step ", steps, ", first in ",
                           Quoted{tensors[static_cast<std::size_t>(first)].name},
                           divergence_advice)};
}

}  // namespace ddp::detail
