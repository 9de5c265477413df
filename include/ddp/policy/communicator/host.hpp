#pragma once

#include "ddp/policy/communicator/host_collectives.hpp"
#include "ddp/policy/communicator/transport/layered_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// The default: shared memory within a machine, and a ring between machines.
class Host : public detail::HostCollectives<detail::LayeredTransport> {
 public:
  explicit Host(World& world) : HostCollectives{world, "Host"} {}
};

}  // namespace ddp
