#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/cluster/acceptor.hpp"
#include "ddp/world/cluster/connector.hpp"
#include "ddp/world/cluster/messages.hpp"
#include "ddp/world/cluster/reception.hpp"
#include "ddp/world/elastic/generation.hpp"
#include "ddp/world/elastic/member.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/membership.hpp"

namespace ddp::detail {

/// Links the members of a generation into the star of a world. A member may take long to come: it
/// has to leave the last world first.
class Assembly {
 public:
  Assembly(const Generation& generation, const Digest& key, Seconds patience)
      : generation_{&generation},
        credentials_{Credentials::of(
            concat("generation ", generation.number, " ", generation.members.front().id.nonce),
            key)},
        patience_{patience} {}

  Membership hold(const FileDescriptor& hub_listener) {
    Membership member{.rank = generation_->rank,
                      .size = static_cast<int>(generation_->members.size()),
                      .topology = generation_->topology(),
                      .generation = generation_->number,
                      .abort_state = generation_->abort_state};
    member.topology.key = credentials_.key;
    if (member.rank == 0) {
      receive_others(hub_listener, member);
    } else {
      member.heartbeat_links.push_back({0, call_hub(heartbeat_line)});
      member.data_links.push_back({0, call_hub(data_line)});
    }
    return member;
  }

 private:
  void receive_others(const FileDescriptor& listener, Membership& hub) {
    for (int rank = 1; rank < hub.size; ++rank) {
      hub.heartbeat_links.push_back({rank});
      hub.data_links.push_back({rank});
    }
    Acceptor gate{listener.duplicate(), credentials_};
    for (const Link& awaited : hub.data_links) {
      while (!awaited.socket.is_open()) {
        check_wait(awaited.peer);
        nap_on(gate);
        for (auto& [caller, socket] : gate.admit()) {
          std::vector<Link>& links =
              caller.line == data_line ? hub.data_links : hub.heartbeat_links;
          links.at(static_cast<std::size_t>(caller.rank) - 1).socket = std::move(socket);
        }
      }
    }
  }

  FileDescriptor call_hub(std::int32_t line) {
    const Member& hub = generation_->members.front();
    const SocketAddress address = hub.address.at(hub.hub_port);
    for (Connector caller{{&address, 1}, {.rank = generation_->rank, .line = line}, credentials_};;
         nap_on(caller)) {
      if (FileDescriptor socket = caller.advance(); socket.is_open()) return socket;
      check_wait(0);
    }
  }

  void check_wait(int peer) {
    AbortState& abort_state = *generation_->abort_state;
    waited_ += timer_.lap(std::chrono::seconds{1});
    if (waited_ > patience_) {
      abort_state.settle(concat(generation_->topology().describe(peer),
                                " is alive, but has not come to regroup in ", patience_.count(),
                                " s"));
    }
    if (abort_state.is_settled()) abort_state.raise();
  }

  const Generation* generation_;
  Credentials credentials_;
  Seconds patience_;
  LapTimer timer_;
  Seconds waited_{};
};

}  // namespace ddp::detail
