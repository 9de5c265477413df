#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Sends bytes on one link while receiving from another, or from the same. Doing both at once keeps
/// ranks that all send from blocking on each other's full buffers.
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
                         is_idle() ? Wait::no_socket : writable(to_->socket));
      }
    }
  }

  /// Appends to a second array to send. Until `turn`, each piece must directly follow the last.
  void queue(std::span<const std::byte> piece) {
    queued_ = queued_.empty() ? piece : std::span{queued_.data(), queued_.size() + piece.size()};
  }

  /// Sends the rest of the first array, and makes the second array the first.
  void turn() {
    while (!outgoing_.empty()) {
      for (Wait wait{*supervisor_}; send_what_fits() == 0;) wait.for_sockets(writable(to_->socket));
    }
    std::swap(outgoing_, queued_);
  }

  /// Sends the rest of both arrays.
  void finish() {
    while (!is_idle()) turn();
  }

 private:
  [[nodiscard]] bool is_idle() const { return outgoing_.empty() && queued_.empty(); }

  std::size_t send_what_fits() {
    std::span<const std::byte>& bytes = outgoing_.empty() ? queued_ : outgoing_;
    const std::size_t sent = checked(send_some(to_->socket, bytes), *to_);
    bytes = bytes.subspan(sent);
    return sent;
  }

  std::size_t checked(Moved moved, const Link& link) {
    if (!moved) supervisor_->fail_on_lost_link(link.peer);
    return *moved;
  }

  Supervisor* supervisor_;
  const Link* to_;
  std::span<const std::byte> outgoing_;
  std::span<const std::byte> queued_;
};

inline void send_all(Supervisor& supervisor, const Link& to, std::span<const std::byte> bytes) {
  Transfer{supervisor, to, bytes}.finish();
}

inline void receive_all(Supervisor& supervisor, const Link& from, std::span<std::byte> bytes) {
  Transfer{supervisor, from, {}}.receive(from, bytes);
}

}  // namespace ddp::detail
