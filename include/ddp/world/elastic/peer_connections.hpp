#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <list>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/elastic/view.hpp"
#include "ddp/world/failure_detector.hpp"

namespace ddp::detail {

/// Finds out whether a member whose connection has closed is dead, since a router can close one
/// too. It connects to the member's listener, and never blocks.
class LivenessProbe {
 public:
  explicit LivenessProbe(const SocketAddress& address) : address_{address} {}

  /// Returns `dead` if the connection is refused, or nothing yet. If the listener answers, the
  /// member lives and only its old connection has gone quiet, so this returns `silent`.
  std::optional<Liveness> advance() {
    if (!socket_.is_open()) {
      socket_ = tcp_socket(address_);
      if (address_.pass_to(::connect, socket_) != 0 && errno != EINPROGRESS)
        return fail_with(errno);
    }
    char byte = 0;
    const ssize_t received = ::recv(socket_.number(), &byte, 1, MSG_DONTWAIT);
    if (received > 0) return Liveness::silent;
    if (received < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    return fail_with(received < 0 ? errno : 0);
  }

  [[nodiscard]] pollfd condition() const { return readable(socket_); }

 private:
  /// A dying process may accept the connection and then drop it. The next attempt is refused.
  std::optional<Liveness> fail_with(int code) {
    socket_ = {};
    if (code == ECONNREFUSED) return Liveness::dead;
    return std::nullopt;
  }

  SocketAddress address_;
  FileDescriptor socket_;
};

/// One member's connections to the few others with which it exchanges messages. A connection opens
/// with the first message, and closes once the peer has been silent for a timeout. Messages that
/// are then on their way are lost. It never blocks.
class PeerConnections {
 public:
  /// It gets `dead` if the peer has ended, and `silent` if only the connection to it has broken.
  using LossHandler = FunctionRef<void(MemberId, Liveness)>;

  PeerConnections(const Member& self, FileDescriptor listener, const Digest& key, Seconds timeout)
      : self_{self},
        key_{key},
        timeout_{timeout},
        acceptor_{std::move(listener), credentials_of(self.id)} {}

  /// A `peer` without a port gets the message only if it is connected. No message may be empty.
  void send(const Member& peer, std::vector<std::byte> message) {
    auto connection = std::find_if(connections_.begin(), connections_.end(), [&](const auto& open) {
      return open.peer && open.peer->id == peer.id && (open.connector || open.detector.is_open());
    });
    if (connection == connections_.end()) {
      if (peer.address.port == 0) return;
      connection = connections_.insert(connection, Connection{peer});
      connection->connector.emplace(std::span{&peer.address, 1}, PeerInfo{},
                                    credentials_of(peer.id));
    }
    connection->connector ? connection->unsent.push_back(std::move(message))
                          : connection->detector.send(message);
  }

  /// Sends and receives what it can. `waited` is the time since the last call. A loss comes after
  /// the last message of its connection. The handlers must not call this object.
  void exchange(Seconds waited, FailureDetector::Handler handle, LossHandler lose) {
    for (Acceptor::Accepted& accepted : acceptor_.accept())
      connections_.emplace_back().detector = FailureDetector{std::move(accepted.socket)};
    for (Connection& connection : connections_) {
      if (connection.connector) connect(connection);
      if (connection.detector.is_open()) receive(connection, waited, handle);
    }
    for (Connection& connection : connections_) {
      if (!connection.detector.is_open() && !connection.is_finished)
        probe(connection, waited, lose);
    }
    connections_.remove_if([](const Connection& connection) { return connection.is_finished; });
  }

  /// Returns whether a message has yet to reach its receiver's machine.
  [[nodiscard]] bool is_delivering() const {
    return std::any_of(connections_.begin(), connections_.end(), [](const Connection& connection) {
      return connection.detector.is_delivering();
    });
  }

  /// Adds the conditions for `poll`, and returns how long the caller may sleep on them.
  [[nodiscard]] Seconds add_conditions(std::vector<pollfd>& conditions) const {
    Seconds limit = Acceptor::timeout;
    acceptor_.add_conditions(conditions);
    for (const Connection& connection : connections_) {
      if (connection.detector.is_open()) conditions.push_back(connection.detector.condition());
      if (connection.connector) connection.connector->add_conditions(conditions);
      if (connection.probe) conditions.push_back(connection.probe->condition());
      if (connection.needs_probe()) limit = retry_time;
    }
    return limit;
  }

 private:
  static constexpr Seconds retry_time = std::chrono::milliseconds{10};

  struct Connection {
    /// The connecting side names itself in its first message.
    std::optional<Member> peer{};
    std::optional<Connector> connector{};
    std::vector<std::vector<std::byte>> unsent{};
    FailureDetector detector{};
    std::optional<LivenessProbe> probe{};
    Seconds unconnected_for{};
    bool is_finished = false;

    /// Returns whether the connection has closed, or the last attempt to open it has failed.
    [[nodiscard]] bool needs_probe() const {
      if (!connector) return !detector.is_open();
      std::vector<pollfd> sockets;
      connector->add_conditions(sockets);
      return std::all_of(sockets.begin(), sockets.end(),
                         [](const pollfd& socket) { return socket.fd < 0; });
    }
  };

  /// The credentials name the listener, so that a stale address cannot lead to another member.
  [[nodiscard]] Credentials credentials_of(MemberId listener) const {
    return Credentials::of(concat("member ", listener.nonce), key_);
  }

  void connect(Connection& connection) const {
    FileDescriptor socket =
        connection.connector ? connection.connector->advance() : FileDescriptor{};
    if (!socket.is_open()) return;
    const std::vector<std::vector<std::byte>> unsent = std::move(connection.unsent);
    connection = {.peer = connection.peer, .detector = FailureDetector{std::move(socket)}};
    connection.detector.send(bytes_of(self_));
    for (const std::vector<std::byte>& message : unsent) connection.detector.send(message);
  }

  /// An empty message announces that its sender closes the connection on purpose.
  void receive(Connection& connection, Seconds waited, FailureDetector::Handler handle) const {
    connection.detector.exchange(waited, [&](std::span<const std::byte> message) {
      if (message.empty()) {
        connection.is_finished = true;
      } else if (connection.peer) {
        handle(message);
      } else {
        if (message.size() != sizeof(Member)) throw_error("a peer did not name itself");
        connection.peer = read_as<Member>(message);
      }
    });
    if (connection.detector.status(timeout_) != FailureDetector::Status::silent) return;
    connection.detector.send({});
    connection.is_finished = true;
  }

  /// A member listens before any other knows of it, so a refused connection proves its death.
  static void probe(Connection& connection, Seconds waited, LossHandler lose) {
    connection.unconnected_for += waited;
    connection.is_finished = !connection.peer || connection.unconnected_for > Acceptor::timeout;
    if (!connection.peer || (!connection.probe && !connection.needs_probe())) return;
    if (!connection.probe) connection.probe.emplace(connection.peer->address);
    const std::optional<Liveness> liveness = connection.probe->advance();
    if (!liveness) return;
    connection.probe.reset();
    if (connection.connector && liveness == Liveness::silent) return;
    connection.is_finished = true;
    lose(connection.peer->id, *liveness);
  }

  Member self_;
  Digest key_;
  Seconds timeout_;
  Acceptor acceptor_;
  std::list<Connection> connections_;
};

}  // namespace ddp::detail
