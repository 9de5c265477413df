#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// Collective. The ranks that give this rank's colour, by key and then by rank.
inline Group find_group(ControlPlane& star, int rank, std::int64_t color, std::int64_t key) {
  std::multimap<std::int64_t, int> by_key;
  int peer = 0;
  for (const auto wish : star.gather({.name = "split"}, bytes_of(std::array{color, key}))) {
    if (read_as<std::int64_t>(wish) == color) by_key.emplace(read_as<std::int64_t>(wish, 1), peer);
    ++peer;
  }
  std::vector<int> ranks;
  ranks.reserve(by_key.size());
  for (const auto& member : by_key) ranks.push_back(member.second);
  return Group::of(std::move(ranks), rank);
}

/// Collective. Links each group into a star of its own.
inline Membership connect_group(const Topology& outer, ConnectionPool& connections,
                                const Group& group) {
  Membership member{
      .rank = group.own, .size = group.size(), .topology = outer.restricted_to(group)};
  if (group.own == 0) allow_more_open_files(2 * group.ranks.size());
  for (std::vector<Link>* links : {&member.heartbeat_links, &member.data_links}) {
    const ConnectionPool::Line line = connections.next_line();
    member.topology.key = hmac(member.topology.key, {bytes_of(line)});
    if (group.own != 0) {
      links->push_back({0, connections.call(group.rank_at(0), line).socket});
      continue;
    }
    for (int place = 1; place < group.size(); ++place)
      links->push_back({place, connections.answer(group.rank_at(place), line).socket});
  }
  return member;
}

}  // namespace ddp::detail
