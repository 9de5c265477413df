#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// What a rank needs to take part in a world. The links form a star: rank 0, the hub, has one of
/// each kind to every other rank, in rank order, and the others have one of each kind to the hub.
struct Membership {
  int rank = 0;
  int size = 1;
  std::vector<Link> heartbeat_links{};
  std::vector<Link> data_links{};
  /// How often the job has been started anew after a failure.
  int restarts = 0;
  Topology topology{};

  // Only the world of all ranks of an elastic job has these.
  int generation = 0;
  std::shared_ptr<AbortState> abort_state{};
  ElasticContext* elastic = nullptr;
};

/// The memberships of `size` ranks on this machine, by rank. Nothing listens.
inline std::vector<Membership> connect_locally(int size, int restarts = 0) {
  std::vector<Membership> members(static_cast<std::size_t>(size));
  // Ranks that are threads hold both ends of each link, here and in their communicators.
  allow_more_open_files(8 * (members.size() - 1));
  const Topology topology{.machines = std::vector<int>(members.size()), .key = random_digest()};
  for (Membership& member : members) member = {.restarts = restarts, .topology = topology};
  Membership& hub = members.front();
  hub.size = size;
  for (int rank = 1; rank < size; ++rank) {
    Membership& member = members[static_cast<std::size_t>(rank)];
    member.rank = rank;
    member.size = size;
    for (const auto links : {&Membership::heartbeat_links, &Membership::data_links}) {
      auto [hub_end, member_end] = socket_pair();
      (hub.*links).push_back({rank, std::move(hub_end)});
      (member.*links).push_back({0, std::move(member_end)});
    }
  }
  return members;
}

}  // namespace ddp::detail
