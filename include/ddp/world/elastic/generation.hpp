#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ddp/detail/sha256.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/elastic/member.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// A list of members that all of them have agreed on, and so one world.
struct Generation {
  int number = 0;
  int rank = 0;
  std::vector<Member> members{};
  /// It is settled as a regrouping when the list changes.
  std::shared_ptr<AbortState> abort_state{};
  /// What has changed since this member's last generation.
  std::string news{};

  [[nodiscard]] Topology topology() const {
    Topology topology{.machines = {},
                      .address = members[static_cast<std::size_t>(rank)].address.at(0)};
    std::map<Digest, int> numbers;
    for (const Member& member : members) {
      const auto [machine, is_new] =
          numbers.try_emplace(member.machine, static_cast<int>(numbers.size()));
      if (is_new && !member.host.text().empty()) topology.hosts.push_back(member.host.text());
      topology.machines.push_back(machine->second);
    }
    return topology;
  }
};

}  // namespace ddp::detail
