#pragma once

#include <poll.h>

#include <chrono>
#include <cstddef>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/cluster/messages.hpp"

namespace ddp::detail {

/// A listening socket that lets in only those who prove the secret. It never blocks.
class Acceptor {
 public:
  /// Past this many unfinished handshakes, the oldest is dropped. A real rank calls again.
  static constexpr std::size_t max_pending = 256;
  /// How long a handshake may take.
  static constexpr Seconds patience = std::chrono::seconds{10};

  struct Arrival {
    Introduction introduction;
    FileDescriptor socket;
  };

  Acceptor(FileDescriptor listener, const Credentials& credentials)
      : listener_{std::move(listener)}, credentials_{credentials} {}

  /// Those who have proved themselves since the last call.
  std::vector<Arrival> admit() {
    std::vector<Arrival> arrivals;
    for (Visitor& visitor : pending_) {
      if (!visitor.response.read(visitor.socket)) continue;
      FileDescriptor socket = std::move(visitor.socket);
      const Response& response = visitor.response.message();
      if (!response.is_valid(visitor.challenge, credentials_)) continue;
      send_at_once(socket, response.listeners_proof(visitor.challenge, credentials_));
      if (socket.is_open()) arrivals.push_back({response.introduction, std::move(socket)});
    }
    std::erase_if(pending_, [](const Visitor& visitor) {
      return !visitor.socket.is_open() || visitor.since_greeting.elapsed() > patience;
    });
    greet_newcomers();
    return arrivals;
  }

  /// Adds what would give `admit` something to do.
  void add_conditions(std::vector<pollfd>& conditions) const {
    conditions.push_back(readable(listener_));
    for (const Visitor& visitor : pending_) conditions.push_back(readable(visitor.socket));
  }

 private:
  struct Visitor {
    FileDescriptor socket;
    Challenge challenge;
    Incoming<Response> response{};
    Stopwatch since_greeting{};
  };

  /// Only a few at a time, so that those before them get their chance to answer.
  void greet_newcomers() {
    for (std::size_t count = 0; count < max_pending / 16; ++count) {
      FileDescriptor socket = accept_or_make_room();
      if (!socket.is_open()) return;
      if (pending_.size() == max_pending) pending_.erase(pending_.begin());
      Visitor& visitor =
          pending_.emplace_back(Visitor{std::move(socket), Challenge::from(credentials_)});
      send_at_once(visitor.socket, bytes_of(visitor.challenge));
    }
  }

  /// Strangers must not be able to end the job by using up its files. But if only a few callers
  /// wait, the limit is too low for the job itself.
  FileDescriptor accept_or_make_room() {
    try {
      return accept_next(listener_);
    } catch (const Error&) {
      if (pending_.size() < max_pending / 16) throw;
      pending_.erase(pending_.begin());
      return {};
    }
  }

  FileDescriptor listener_;
  Credentials credentials_;
  std::vector<Visitor> pending_;
};

}  // namespace ddp::detail
