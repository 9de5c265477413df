/// How a process comes to be a member of an elastic job.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/connector.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/cluster/messages.hpp"
#include "ddp/world/elastic/member.hpp"

namespace ddp::detail {

/// Each member has a connection to every other.
inline constexpr int max_members = 1024;

/// Where newcomers find a job. The eldest member on each machine answers.
struct Door {
  /// Their key is that of the whole job.
  Credentials credentials{};
  /// For messages.
  std::string description{};
  std::vector<SocketAddress> addresses{};
  /// It may return no listener.
  std::function<FileDescriptor()> open{};
};

/// All that is said at the door.
struct Invitation {
  Member sponsor{};
  /// 0 if the job is full.
  std::uint32_t intake = 0;
  std::int32_t restarts = 0;
  /// How far training has come, so that a newcomer who outlives all others knows what was lost.
  std::int64_t steps = 0;
  /// 1 if the newcomer must wait, since its arrival would cost the job all of its steps.
  std::int64_t is_too_early = 0;
};

static_assert(std::has_unique_object_representations_v<Invitation>, "it is sent as it is");

/// A process that is about to be a member.
struct Enlistment {
  Member self{};
  FileDescriptor mesh_listener{};
  FileDescriptor hub_listener{};
  /// As for `Roll`.
  std::vector<Member> known{};
  int restarts = 0;
  std::int64_t steps = 0;

  /// Starts to listen at the address of `self`, and gives it an id that is new.
  static Enlistment of(Member self) {
    const auto listen = [&](Port& port) {
      FileDescriptor listener = try_to_listen(self.address.at(0));
      if (!listener.is_open()) throw_error("cannot listen at ", self.address.at(0));
      port = SocketAddress::of(listener).value_or(SocketAddress{}).port;
      return listener;
    };
    self.id.nonce = read_as<std::uint64_t>(random_digest());
    FileDescriptor mesh = listen(self.address.port);
    FileDescriptor hub = listen(self.hub_port);
    return {self, std::move(mesh), std::move(hub)};
  }
};

/// `self` has its host and machine. Its address is the one by which it reaches the door, unless one
/// was `chosen`.
inline Enlistment accept_invitation(const Invitation& invitation, Member self,
                                    const FileDescriptor& connection,
                                    const std::optional<SocketAddress>& chosen) {
  if (invitation.intake == 0) throw_error("cannot join the job, which takes no more ranks");
  const SocketAddress& sponsors = invitation.sponsor.address;
  const SocketAddress own = SocketAddress::of(connection).value_or(SocketAddress{});
  if (sponsors.is_loopback() && self.machine != invitation.sponsor.machine && !own.is_loopback()) {
    throw_error("cannot join the job, whose ranks listen only on the loopback interface of ",
                invitation.sponsor.host.text(), "; start them with DDP_SOCKET_IFNAME");
  }
  self.id.intake = invitation.intake;
  self.address = chosen.value_or(own.is_loopback() ? sponsors : own);
  Enlistment enlistment = Enlistment::of(self);
  enlistment.known = {invitation.sponsor, enlistment.self};
  enlistment.restarts = invitation.restarts;
  enlistment.steps = invitation.steps;
  return enlistment;
}

/// Calls at the door until a member answers, and the job can take a rank.
inline Enlistment apply_at(const Door& door, const Member& self,
                           const std::optional<SocketAddress>& chosen, Seconds timeout) {
  Stopwatch watch;
  bool has_told = false;
  for (Connector caller{door.addresses, {}, door.credentials};; nap_on(caller)) {
    if (const FileDescriptor socket = caller.advance(); socket.is_open()) {
      Invitation invitation;
      if (move_within(std::chrono::seconds{2}, socket, writable_bytes_of(invitation))) {
        if (invitation.is_too_early == 0)
          return accept_invitation(invitation, self, socket, chosen);
        if (!std::exchange(has_told, true))
          tell("waiting to join until the job, whose state is sharded, has saved a checkpoint");
        std::this_thread::sleep_for(std::chrono::milliseconds{500});
        watch = {};
      }
    }
    if (watch.elapsed() < timeout) continue;
    throw_error("cannot join the job at ", door.description,
                caller.was_refused()
                    ? ", which has another DDP_SECRET"
                    : concat(": none of its ranks has answered within ", timeout.count(), " s"));
  }
}

}  // namespace ddp::detail
