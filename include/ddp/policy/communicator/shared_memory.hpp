#pragma once

#include "ddp/policy/communicator/host_collectives.hpp"
#include "ddp/policy/communicator/transport/shared_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// For ranks on one machine. It reduces memory from its own `allocate` in place, and adds in rank
/// order, so its sums do not depend on how the data is cut into calls.
class SharedMemory : public detail::HostCollectives<detail::SharedTransport> {
 public:
  explicit SharedMemory(World& world) : HostCollectives{world, "SharedMemory"} {}
};

}  // namespace ddp
