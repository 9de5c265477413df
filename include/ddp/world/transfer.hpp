#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Sends bytes down one link while receiving from another, or from the same. Doing both at once
/// keeps ranks that all send from blocking on each other's full buffers.
class Transfer {
 public:
  Transfer(Supervisor& supervisor, const Link& to, std::span<const std::byte> outgoing)
      : supervisor_{&supervisor}, to_{&to}, outgoing_{outgoing} {}

  /// Fills `incoming`, and meanwhile sends as much as the other link takes.
  void receive(const Link& from, std::span<std::byte> incoming) {
    Wait wait{*supervisor_};
    while (!incoming.empty()) {
      const std::size_t sent = send_what_fits();
      const std::size_t received = checked(receive_some(from.socket, incoming), from);
      incoming = incoming.subspan(received);
      if (sent + received > 0) {
        wait = Wait{*supervisor_};
      } else {
        wait.for_sockets(readable(from.socket),
                         outgoing_.empty() ? Wait::no_socket : writable(to_->socket));
      }
    }
  }

  /// Sends the rest.
  void finish() {
    while (!outgoing_.empty()) {
      for (Wait wait{*supervisor_}; send_what_fits() == 0;) wait.for_sockets(writable(to_->socket));
    }
  }

 private:
  std::size_t send_what_fits() {
    const std::size_t sent = checked(send_some(to_->socket, outgoing_), *to_);
    outgoing_ = outgoing_.subspan(sent);
    return sent;
  }

  std::size_t checked(Moved moved, const Link& link) {
    if (!moved) supervisor_->fail_on_lost_link(link.peer);
    return *moved;
  }

  Supervisor* supervisor_;
  const Link* to_;
  std::span<const std::byte> outgoing_;
};

inline void send_all(Supervisor& supervisor, const Link& to, std::span<const std::byte> bytes) {
  Transfer{supervisor, to, bytes}.finish();
}

inline void receive_all(Supervisor& supervisor, const Link& from, std::span<std::byte> bytes) {
  Transfer{supervisor, from, {}}.receive(from, bytes);
}

}  // namespace ddp::detail
