#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/elastic/membership_message.hpp"
#include "ddp/world/elastic/membership_protocol.hpp"

namespace ddp::detail {

/// Finds out whether a member whose connection has closed is dead, since a router can close one
/// too. It connects to the member's listener, and never blocks.
class LivenessProbe {
 public:
  explicit LivenessProbe(const SocketAddress& address) : address_{address} {}

  /// Returns `dead` if the connection is refused, `silent` if the member answers, or nothing yet.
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

/// One member's connections to all the others. The younger of two connects. It never blocks.
class PeerConnections {
 public:
  using Handler = FunctionRef<void(const MembershipMessage&)>;

  PeerConnections(MemberId self, FileDescriptor listener, const Digest& key)
      : self_{self}, key_{key}, acceptor_{std::move(listener), credentials_of(self)} {}

  /// Queues the message if the connection is not up yet.
  void send(const Member& peer, const MembershipMessage& message) {
    Connection& connection = connections_[peer.id];
    connection.address = peer.address;
    if (!std::exchange(connection.is_wanted, true) && peer.id < self_ && !connection.was_connected)
      connection.connector.emplace(std::span{&peer.address, 1}, PeerInfo{},
                                   credentials_of(peer.id));
    message.append_to(connection.outbox);
    connection.flush();
  }

  /// Sends and receives what it can. `waited` is the time since the last call.
  void exchange(Seconds waited, Handler handle) {
    for (Acceptor::Accepted& accepted : acceptor_.accept())
      unidentified_.emplace_back().connect(std::move(accepted.socket));
    for (Connection& connection : unidentified_) identify(connection);
    std::erase_if(unidentified_,
                  [](const Connection& connection) { return !connection.socket.is_open(); });

    for (auto& [id, connection] : connections_) {
      if (connection.connector) connection.connect(connection.connector->advance());
      connection.silence += waited;
      connection.fill();
      std::span<const std::byte> rest = connection.inbox;
      while (const std::optional<MembershipMessage> message = MembershipMessage::take_from(rest)) {
        connection.silence = {};
        connection.is_suspect = false;
        handle(*message);
      }
      connection.inbox.erase(connection.inbox.begin(), connection.inbox.end() - std::ssize(rest));
      connection.flush();
    }
  }

  /// Call it after a long pause of this process. Any peer may have gone on without this member, so
  /// until a peer sends again, its exit counts only as silence.
  void suspect_all() {
    for (auto& [id, connection] : connections_) connection.is_suspect = true;
  }

  [[nodiscard]] bool is_suspect(FunctionRef<bool(MemberId)> is_present) const {
    return std::any_of(connections_.begin(), connections_.end(), [&](const auto& entry) {
      return entry.second.is_suspect && is_present(entry.first);
    });
  }

  /// Calls `lose` for each peer whose connection has closed, or who has been silent for `timeout`.
  void find_lost(Seconds timeout, FunctionRef<void(MemberId, Liveness)> lose) {
    for (auto& [id, connection] : connections_) {
      if (connection.is_wanted && connection.was_connected && !connection.socket.is_open()) {
        if (!connection.probe) connection.probe.emplace(connection.address);
        if (const std::optional<Liveness> liveness = connection.probe->advance())
          lose(id, connection.is_suspect ? Liveness::silent : *liveness);
      }
      if (connection.is_wanted && !connection.was_connected && is_gone(connection))
        lose(id, connection.is_suspect ? Liveness::silent : Liveness::dead);
      if (connection.silence > timeout) lose(id, Liveness::silent);
    }
  }

  /// Forgets absent members. It closes no connection that was used, since that looks like a death.
  void keep_only(FunctionRef<bool(MemberId)> is_present) {
    std::erase_if(connections_, [&](const auto& entry) {
      return !is_present(entry.first) && !(entry.second.is_wanted && entry.second.socket.is_open());
    });
  }

  /// Returns whether a message to a present member has yet to reach that member's machine.
  [[nodiscard]] bool is_delivering(FunctionRef<bool(MemberId)> is_present) const {
    return std::any_of(connections_.begin(), connections_.end(), [&](const auto& entry) {
      const Connection& connection = entry.second;
      return is_present(entry.first) && connection.socket.is_open() &&
             (!connection.outbox.empty() || detail::is_delivering(connection.socket));
    });
  }

  /// Adds the conditions for `poll`, and returns how long the caller may sleep on them.
  [[nodiscard]] Seconds add_conditions(std::vector<pollfd>& conditions) const {
    Seconds limit = Acceptor::timeout;
    acceptor_.add_conditions(conditions);
    for (const Connection& connection : unidentified_)
      conditions.push_back(readable(connection.socket));
    for (const auto& [id, connection] : connections_) {
      conditions.push_back(readable(connection.socket));
      if (!connection.outbox.empty()) conditions.back().events |= POLLOUT;
      if (connection.connector) connection.connector->add_conditions(conditions);
      if (connection.probe) conditions.push_back(connection.probe->condition());
      if (connection.connector ||
          ((connection.was_connected || connection.is_wanted) && !connection.socket.is_open()))
        limit = std::chrono::milliseconds{10};
    }
    return limit;
  }

 private:
  struct Connection {
    SocketAddress address;
    std::optional<Connector> connector;
    std::optional<LivenessProbe> probe;
    FileDescriptor socket;
    std::vector<std::byte> inbox;
    std::vector<std::byte> outbox;
    Seconds silence{};
    /// The next probe is sent when `silence` reaches this.
    Seconds next_probe = std::chrono::milliseconds{250};
    bool is_wanted = false;
    bool was_connected = false;
    bool is_suspect = false;

    void connect(FileDescriptor established) {
      if (!established.is_open()) return;
      socket = std::move(established);
      was_connected = true;
      connector.reset();
      probe.reset();
    }

    void fill() {
      std::array<std::byte, 4096> buffer{};
      for (Moved moved = buffer.size(); socket.is_open() && moved != 0;) {
        moved = receive_some(socket, buffer);
        if (!moved) socket = {};
        inbox.insert(inbox.end(), buffer.data(), buffer.data() + moved.value_or(0));
      }
    }

    /// It ignores a closed socket, which `fill` finds after it has read the last messages.
    void flush() {
      if (!socket.is_open()) return;
      const std::size_t sent = send_some(socket, outbox).value_or(outbox.size());
      outbox.erase(outbox.begin(), outbox.begin() + static_cast<std::ptrdiff_t>(sent));
    }
  };

  /// Returns whether a peer has died before it could connect. A member listens before any other
  /// knows of it, so a refused connection proves that.
  static bool is_gone(Connection& connection) {
    if (connection.silence < connection.next_probe) return false;
    if (!connection.probe) connection.probe.emplace(connection.address);
    const std::optional<Liveness> liveness = connection.probe->advance();
    if (liveness == Liveness::silent) {
      connection.probe.reset();
      connection.next_probe = 1.5 * connection.silence;
    }
    return liveness == Liveness::dead;
  }

  /// The credentials name the listener, so that a stale address cannot lead to another member.
  [[nodiscard]] Credentials credentials_of(MemberId listener) const {
    return Credentials::of(concat("member ", listener.nonce), key_);
  }

  /// The first message on an accepted connection says which member it is from.
  void identify(Connection& accepted) {
    accepted.fill();
    std::span<const std::byte> bytes = accepted.inbox;
    const std::optional<MembershipMessage> first = MembershipMessage::take_from(bytes);
    if (!first) return;
    Connection& connection = connections_[first->report.sender];
    if (!std::exchange(connection.was_connected, true)) {
      connection.inbox = std::move(accepted.inbox);
      connection.socket = std::move(accepted.socket);
      connection.probe.reset();
    }
    accepted.socket = {};
  }

  MemberId self_;
  Digest key_;
  Acceptor acceptor_;
  std::vector<Connection> unidentified_;
  std::map<MemberId, Connection> connections_;
};

}  // namespace ddp::detail
