#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/peer_listener.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// A longer pause in a wait for a connection means that this process was stopped, and does not
/// count.
inline constexpr Seconds longest_connection_lap = std::chrono::seconds{1};

/// Returns a closed socket if the peer cannot be reached. That takes longer than `timeout`, so that
/// the watchdog names a peer that is frozen or cut off first.
inline FileDescriptor await_connection(Supervisor& supervisor, Connector& connector) {
  LapTimer timer;
  for (Seconds waited{}; waited <= supervisor.timeout() + longest_connection_lap;
       wait_briefly_for(connector)) {
    if (FileDescriptor socket = connector.advance(); socket.is_open()) return socket;
    supervisor.check_wait(waited += timer.lap(longest_connection_lap));
  }
  return {};
}

/// Connects any two ranks of a world over TCP, when they first need it.
class ConnectionPool {
 public:
  /// A tag that tells apart the connections between two ranks.
  using Tag = std::int32_t;

  /// Collective. `listener` must outlive it.
  ConnectionPool(Supervisor& supervisor, ControlPlane& control_plane, PeerListener& listener)
      : supervisor_{&supervisor}, listener_{&listener}, world_{listener.add_world()} {
    const Peer own{listener.address(), world_, supervisor.job().rank()};
    for (const auto part : control_plane.gather({.name = "connect"}, bytes_of(own)))
      peers_.push_back(read_as<Peer>(part));
  }

  ConnectionPool(const ConnectionPool&) = delete;
  ConnectionPool& operator=(const ConnectionPool&) = delete;
  ~ConnectionPool() { listener_->remove_world(world_); }

  /// Returns a new tag. Every rank must take the same tags in order, even those that it won't use.
  Tag next_tag() { return ++tags_; }

  [[nodiscard]] const SocketAddress& address_of(int rank) const {
    return peers_[static_cast<std::size_t>(rank)].address;
  }

  /// Connects to `peer`.
  Link connect(int peer, Tag tag) {
    const SocketAddress& address = address_of(peer);
    if (address.port == 0) fail_to_reach(peer, ", which cannot listen at its address");
    const Peer& target = peers_[static_cast<std::size_t>(peer)];
    Connector connector{{&address, 1},
                        {.rank = supervisor_->rank(), .tag = tag, .world = target.world},
                        listener_->credentials_of(target.job_rank)};
    FileDescriptor socket = await_connection(*supervisor_, connector);
    if (!socket.is_open()) fail_to_reach(peer, concat(" at ", address));
    return {peer, std::move(socket)};
  }

  /// Waits until `peer` has connected.
  Link accept(int peer, Tag tag) {
    LapTimer timer;
    for (Seconds waited{};; supervisor_->check_wait(waited += timer.lap(longest_connection_lap))) {
      supervisor_->stall_timer().note_wait(waited);
      FileDescriptor socket = listener_->take({.rank = peer, .tag = tag, .world = world_});
      if (socket.is_open()) return {peer, std::move(socket)};
    }
  }

 private:
  struct Peer {
    SocketAddress address;
    std::int32_t world = 0;  // The number by which its listener knows this world.
    std::int32_t job_rank = 0;
  };

  [[noreturn]] void fail_to_reach(int peer, std::string_view detail) const {
    supervisor_->await_cause({});
    supervisor_->fail(concat(supervisor_->name(), " cannot reach ",
                             supervisor_->topology().describe(peer), detail,
                             "; check the firewall, or set DDP_SOCKET_IFNAME"));
  }

  Supervisor* supervisor_;
  PeerListener* listener_;
  std::int32_t world_;
  std::vector<Peer> peers_;
  Tag tags_ = 0;
};

}  // namespace ddp::detail
