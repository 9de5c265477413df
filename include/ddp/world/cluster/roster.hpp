#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// What rank 0 tells each rank at the end of a meeting. Unless it has a complaint, the roster
/// follows: the machine of each rank, and then the name of each machine.
struct Welcome {
  using Complaint = WireText<510>;

  Complaint complaint{};
  /// The receiver's, as the others can reach it.
  SocketAddress address{};
  std::uint32_t machines = 0;
  /// The most that any rank has counted.
  std::int32_t restarts = 0;

  /// Throws if no job of `ranks` ranks has such a roster.
  [[nodiscard]] std::size_t roster_bytes(int ranks) const {
    if (machines < 1 || machines > static_cast<std::uint32_t>(ranks))
      throw_error("rank 0 sent a roster of ", machines, " machines for ", ranks, " ranks");
    return static_cast<std::size_t>(ranks) * sizeof(int) + machines * sizeof(HostName);
  }
};
static_assert(std::has_unique_object_representations_v<Welcome>, "it is sent as it is");

inline std::vector<std::byte> encode_roster(const Topology& topology) {
  const std::span<const std::byte> machines = std::as_bytes(std::span{topology.machines});
  std::vector<std::byte> roster(machines.size() + topology.hosts.size() * sizeof(HostName));
  copy_bytes(machines, roster.data());
  for (std::size_t i = 0; i < topology.hosts.size(); ++i)
    copy_bytes(bytes_of(HostName::of(topology.hosts[i])),
               &roster[machines.size() + i * sizeof(HostName)]);
  return roster;
}

/// Requires that `roster` has the size that `welcome` gives it.
inline Topology decode_roster(const Welcome& welcome, int ranks,
                              std::span<const std::byte> roster) {
  Topology topology{.machines = {}, .address = welcome.address};
  const std::span<const std::byte> names =
      roster.subspan(static_cast<std::size_t>(ranks) * sizeof(int));
  for (std::size_t rank = 0; rank < static_cast<std::size_t>(ranks); ++rank) {
    const auto machine = read_as<std::uint32_t>(roster, rank);
    if (machine > topology.hosts.size() || machine >= welcome.machines)
      throw_error("rank 0 sent a roster with rank ", rank, " on machine ", machine);
    if (machine == topology.hosts.size())
      topology.hosts.push_back(read_as<HostName>(names, machine).text());
    topology.machines.push_back(static_cast<int>(machine));
  }
  return topology;
}

}  // namespace ddp::detail
