#pragma once

#include <cstdint>

#include "ddp/policy/communicator/host_collectives.hpp"
#include "ddp/transport/layered_transport.hpp"
#include "ddp/transport/ring_transport.hpp"
#include "ddp/transport/shared_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// The default: shared memory within a machine, and a ring between machines.
class Host : public detail::HostCollectives<detail::LayeredTransport> {
 public:
  explicit Host(World& world) : HostCollectives{world, "Host"} {}
};

/// For ranks on one machine. It reduces memory from its own `allocate` in place, and adds in rank
/// order, so its sums do not depend on how the data is cut into calls.
class SharedMemory : public detail::HostCollectives<detail::SharedTransport> {
 public:
  explicit SharedMemory(World& world) : HostCollectives{world, "SharedMemory"} {}
};

/// A ring of TCP connections. In an all-reduce each of W ranks sends 2(W - 1)/W of the data, which
/// is the least that any algorithm can.
class TcpRing : public detail::HostCollectives<detail::RingTransport> {
 public:
  explicit TcpRing(World& world) : HostCollectives{world, "TcpRing"} {}

  /// All that this rank has written to its socket, with the short header of each call.
  [[nodiscard]] std::int64_t bytes_sent() const { return transport().bytes_sent(); }
};

}  // namespace ddp
