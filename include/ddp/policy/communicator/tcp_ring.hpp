#pragma once

#include <cstdint>

#include "ddp/policy/communicator/host_collectives.hpp"
#include "ddp/policy/communicator/transport/ring_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// A ring of TCP connections. In an all-reduce each of W ranks sends 2(W - 1)/W of the data, which
/// is the least that any algorithm can.
class TcpRing : public detail::HostCollectives<detail::RingTransport> {
 public:
  explicit TcpRing(World& world) : HostCollectives{world, "TcpRing"} {}

  /// All that this rank has written to its socket, with the short header of each call.
  [[nodiscard]] std::int64_t bytes_sent() const { return transport().bytes_sent(); }
};

}  // namespace ddp
