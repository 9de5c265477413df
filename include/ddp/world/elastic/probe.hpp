#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <optional>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/world/elastic/member.hpp"

namespace ddp::detail {

/// Finds out why the connection to a member has closed, which a router can cause as well as a
/// death. It calls the member's gate, and never blocks.
class Probe {
 public:
  explicit Probe(const SocketAddress& gate) : gate_{gate} {}

  /// Dead if its machine says that nothing listens, and silent if the gate answers.
  std::optional<Fate> advance() {
    if (!socket_.is_open()) {
      socket_ = tcp_socket(gate_);
      if (gate_.pass_to(::connect, socket_) != 0 && errno != EINPROGRESS) return fail_with(errno);
    }
    char byte = 0;
    const ssize_t received = ::recv(socket_.number(), &byte, 1, MSG_DONTWAIT);
    if (received > 0) return Fate::silent;
    if (received < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    return fail_with(received < 0 ? errno : 0);
  }

  [[nodiscard]] pollfd has_news() const { return readable(socket_); }

 private:
  /// A process that is dying may take the call and then drop it. The next one is refused.
  std::optional<Fate> fail_with(int code) {
    socket_ = {};
    if (code == ECONNREFUSED) return Fate::dead;
    return std::nullopt;
  }

  SocketAddress gate_;
  FileDescriptor socket_;
};

}  // namespace ddp::detail
