#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/cluster/messages.hpp"

namespace ddp::detail {

/// Calls several addresses, again and again, until one is its job's `Acceptor`. It sends nothing to
/// whatever else listens there. It never blocks.
class Connector {
 public:
  Connector(std::span<const SocketAddress> addresses, const Introduction& introduction,
            const Credentials& credentials)
      : introduction_{introduction}, credentials_{credentials} {
    for (const SocketAddress& address : addresses)
      attempts_.push_back({address, connect_to(address)});
  }

  /// The connection, once both sides have proved themselves. Until then, none.
  FileDescriptor advance() {
    if (!chosen_.is_open()) {
      look_for_gate();
      return {};
    }
    const bool is_whole = proof_.read(chosen_);
    if (is_whole && same_digest(proof_.message(), expected_proof_)) return std::move(chosen_);
    if (is_whole) chosen_ = {};
    was_refused_ = !chosen_.is_open() || was_refused_;
    return {};
  }

  /// Whether it has found the gate and failed the handshake, as it does with another secret.
  [[nodiscard]] bool was_refused() const { return was_refused_; }

  void add_conditions(std::vector<pollfd>& conditions) const {
    conditions.push_back(readable(chosen_));
    for (const Attempt& attempt : attempts_) conditions.push_back(readable(attempt.socket));
  }

 private:
  static constexpr Seconds first_pause = std::chrono::milliseconds{10};
  static constexpr Seconds longest_pause = std::chrono::milliseconds{500};
  /// For a listener that is silent, which may be a stranger that later makes way.
  static constexpr Seconds patience = std::chrono::seconds{5};

  struct Attempt {
    SocketAddress address;
    FileDescriptor socket;
    Seconds pause = first_pause;
    Incoming<Challenge> challenge{};
    Stopwatch since_call{};
  };

  void look_for_gate() {
    for (Attempt& attempt : attempts_) {
      if (attempt.since_call.elapsed() > (attempt.socket.is_open() ? patience : attempt.pause)) {
        attempt = {attempt.address, connect_to(attempt.address),
                   std::min(longest_pause, 1.5 * attempt.pause)};
      }
      if (!attempt.socket.is_open() || !attempt.challenge.read(attempt.socket)) continue;
      FileDescriptor socket = std::move(attempt.socket);
      if (attempt.challenge.message().is_from(credentials_))
        return respond(std::move(socket), attempt.challenge.message());
    }
  }

  /// Only on one connection: two addresses may lead to the same gate.
  void respond(FileDescriptor socket, const Challenge& challenge) {
    const Response response = Response::to(challenge, introduction_, credentials_);
    expected_proof_ = response.listeners_proof(challenge, credentials_);
    proof_ = {};
    chosen_ = std::move(socket);
    send_at_once(chosen_, bytes_of(response));
    for (Attempt& attempt : attempts_) attempt.socket = {};
  }

  Introduction introduction_;
  Credentials credentials_;
  std::vector<Attempt> attempts_;
  FileDescriptor chosen_;
  Digest expected_proof_{};
  Incoming<Digest> proof_;
  bool was_refused_ = false;
};

}  // namespace ddp::detail
