#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ddp/detail/annotations.hpp"

namespace ddp::detail {

/// An ordered subset of a world's ranks.
struct Group {
  std::vector<int> ranks;
  /// This rank's index in `ranks`, or -1 if it is not one of them.
  int own = -1;

  DDP_DECL static Group of(std::vector<int> members, int rank);
  DDP_DECL static Group of_all(int rank, int size);

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  [[nodiscard]] int rank_at(int index) const { return ranks[static_cast<std::size_t>(index)]; }
};

/// Which ranks of a world share a machine.
struct Topology {
  /// Each rank's machine. Machines are numbered in the order of their lowest ranks.
  std::vector<int> machines{0};
  /// Each machine's host name. It is empty for a job that `launch` has forked.
  std::vector<std::string> hosts{};
  /// Each rank's number in the whole job. It is empty unless the world came from a split.
  std::vector<int> job_ranks{};

  [[nodiscard]] int machine_of(int rank) const { return machines[static_cast<std::size_t>(rank)]; }
  /// Returns the ranks of each machine, in order.
  [[nodiscard]] DDP_DECL std::vector<std::vector<int>> ranks_by_machine() const;
  /// Returns the ranks that share a machine with `rank`, as that rank sees them.
  [[nodiscard]] DDP_DECL Group machine_around(int rank) const;
  /// Returns how many of the ranks below `limit` are on the machine of `rank`.
  [[nodiscard]] DDP_DECL int count_beside(int rank, int limit) const;
  /// Returns how many of the ranks below `limit` have the host name of `rank`. Unlike
  /// `count_beside`, it includes ranks that a container has put into namespaces of their own.
  [[nodiscard]] DDP_DECL int count_on_host(int rank, int limit) const;
  /// Returns the topology of a world that consists of `group`.
  [[nodiscard]] DDP_DECL Topology restricted_to(const Group& group) const;
  /// Returns "rank 2", "rank 2 on host b", or "rank 2 on host b (rank 0 of its group)".
  [[nodiscard]] DDP_DECL std::string describe(int rank) const;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/topology.ipp"
#endif
