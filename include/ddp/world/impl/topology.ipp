#pragma once

#include <algorithm>
#include <utility>

#include "ddp/detail/text.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

DDP_DECL Group Group::of(std::vector<int> members, int rank) {
  const auto found = std::find(members.begin(), members.end(), rank);
  const int index = found == members.end() ? -1 : static_cast<int>(found - members.begin());
  return {std::move(members), index};
}

DDP_DECL Group Group::of_all(int rank, int size) {
  std::vector<int> all(static_cast<std::size_t>(size));
  for (int next = 0; int& member : all) member = next++;
  return {std::move(all), rank};
}

inline int job_rank_of(const Topology& topology, int rank) {
  return topology.job_ranks.empty() ? rank : topology.job_ranks[static_cast<std::size_t>(rank)];
}

DDP_DECL std::vector<std::vector<int>> Topology::ranks_by_machine() const {
  std::vector<std::vector<int>> groups;
  for (int rank = 0; const int machine : machines) {
    groups.resize(std::max(groups.size(), static_cast<std::size_t>(machine) + 1));
    groups[static_cast<std::size_t>(machine)].push_back(rank++);
  }
  return groups;
}

DDP_DECL Group Topology::machine_around(int rank) const {
  return Group::of(ranks_by_machine()[static_cast<std::size_t>(machine_of(rank))], rank);
}

DDP_DECL int Topology::count_beside(int rank, int limit) const {
  return static_cast<int>(std::count(machines.begin(), machines.begin() + limit, machine_of(rank)));
}

DDP_DECL int Topology::count_on_host(int rank, int limit) const {
  if (hosts.empty()) return count_beside(rank, limit);
  const std::string& host = hosts[static_cast<std::size_t>(machine_of(rank))];
  const auto is_there = [&](int other) { return hosts[static_cast<std::size_t>(other)] == host; };
  return static_cast<int>(std::count_if(machines.begin(), machines.begin() + limit, is_there));
}

DDP_DECL Topology Topology::restricted_to(const Group& group) const {
  Topology part{.machines = {}};
  std::vector<int> numbers(machines.size(), -1);  // It maps old machine numbers to new ones.
  for (int count = 0; const int rank : group.ranks) {
    const auto machine = static_cast<std::size_t>(machine_of(rank));
    if (numbers[machine] < 0) {
      numbers[machine] = count++;
      if (!hosts.empty()) part.hosts.push_back(hosts[machine]);
    }
    part.machines.push_back(numbers[machine]);
    part.job_ranks.push_back(job_rank_of(*this, rank));
  }
  return part;
}

DDP_DECL std::string Topology::describe(int rank) const {
  if (rank < 0 || rank >= std::ssize(machines)) return concat("rank ", rank);
  return concat(
      "rank ", job_rank_of(*this, rank),
      hosts.empty() ? "" : " on host " + hosts[static_cast<std::size_t>(machine_of(rank))],
      job_ranks.empty() ? "" : concat(" (rank ", rank, " of its group)"));
}

}  // namespace ddp::detail
