#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// Some of a world's ranks, in order, and this rank's place among them.
struct Group {
  std::vector<int> ranks;
  /// Negative if this rank is not one of them.
  int own = -1;

  static Group of(std::vector<int> members, int rank) {
    const auto found = std::find(members.begin(), members.end(), rank);
    const int place = found == members.end() ? -1 : static_cast<int>(found - members.begin());
    return {std::move(members), place};
  }

  static Group of_all(int rank, int size) {
    std::vector<int> all(static_cast<std::size_t>(size));
    for (int next = 0; int& member : all) member = next++;
    return {std::move(all), rank};
  }

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  [[nodiscard]] int rank_at(int place) const { return ranks[static_cast<std::size_t>(place)]; }
};

/// Which ranks share a machine, and how this rank meets others over the network.
struct Topology {
  /// By rank. Machines are numbered in the order of their lowest ranks.
  std::vector<int> machines{0};
  /// By machine. Empty for a job that `launch` forked, whose messages need no host.
  std::vector<std::string> hosts{};
  /// Where the others can reach this rank.
  SocketAddress address{};
  /// What the ranks prove that they know when they connect.
  Digest key{};
  /// By rank, for a world that came from a split: its number in the whole job.
  std::vector<int> job_ranks{};

  [[nodiscard]] int machine_of(int rank) const { return machines[static_cast<std::size_t>(rank)]; }

  /// The ranks of each machine, in order.
  [[nodiscard]] std::vector<std::vector<int>> ranks_by_machine() const {
    std::vector<std::vector<int>> groups;
    for (int rank = 0; const int machine : machines) {
      groups.resize(std::max(groups.size(), static_cast<std::size_t>(machine) + 1));
      groups[static_cast<std::size_t>(machine)].push_back(rank++);
    }
    return groups;
  }

  /// How many of the ranks below `limit` are on the machine of `rank`.
  [[nodiscard]] int count_beside(int rank, int limit) const {
    return static_cast<int>(
        std::count(machines.begin(), machines.begin() + limit, machine_of(rank)));
  }

  /// How many of the ranks below `limit` have the host name of `rank`. Unlike `count_beside`, this
  /// includes ranks that a container has put into namespaces of their own.
  [[nodiscard]] int count_on_host(int rank, int limit) const {
    if (hosts.empty()) return count_beside(rank, limit);
    const auto host_of = [&](int machine) -> auto& {
      return hosts[static_cast<std::size_t>(machine)];
    };
    return static_cast<int>(
        std::count_if(machines.begin(), machines.begin() + limit,
                      [&](int machine) { return host_of(machine) == host_of(machine_of(rank)); }));
  }

  /// That of a world of these ranks, in this order.
  [[nodiscard]] Topology restricted_to(const Group& group) const {
    Topology part{.machines = {}, .address = address, .key = key};
    std::vector<int> numbers(machines.size(), -1);  // By machine.
    int count = 0;
    for (const int rank : group.ranks) {
      const auto machine = static_cast<std::size_t>(machine_of(rank));
      if (numbers[machine] < 0) {
        numbers[machine] = count++;
        if (!hosts.empty()) part.hosts.push_back(hosts[machine]);
      }
      part.machines.push_back(numbers[machine]);
      part.job_ranks.push_back(job_rank_of(rank));
    }
    return part;
  }

  /// "rank 2", "rank 2 on host b", or "rank 2 on host b (rank 0 of its group)".
  [[nodiscard]] std::string describe(int rank) const {
    if (rank < 0 || rank >= std::ssize(machines)) return concat("rank ", rank);
    return concat(
        "rank ", job_rank_of(rank),
        hosts.empty() ? "" : " on host " + hosts[static_cast<std::size_t>(machine_of(rank))],
        job_ranks.empty() ? "" : concat(" (rank ", rank, " of its group)"));
  }

 private:
  [[nodiscard]] int job_rank_of(int rank) const {
    return job_ranks.empty() ? rank : job_ranks[static_cast<std::size_t>(rank)];
  }
};

}  // namespace ddp::detail
