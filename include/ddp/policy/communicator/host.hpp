#pragma once

#include "ddp/policy/communicator/host_collectives.hpp"
#include "ddp/policy/communicator/transport/shared_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// The default: the fastest route between the ranks' host memories. The ranks of a launched job
/// are on one machine, where that is shared memory.
class Host : public detail::HostCollectives<detail::SharedTransport> {
 public:
  explicit Host(World& world) : HostCollectives{world, "Host"} {}
};

}  // namespace ddp
