#pragma once

#include <algorithm>
#include <array>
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
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/world/cluster/acceptor.hpp"
#include "ddp/world/cluster/connector.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/elastic/letter.hpp"
#include "ddp/world/elastic/member.hpp"
#include "ddp/world/elastic/probe.hpp"

namespace ddp::detail {

/// One member's connections to all the others. The younger of two calls the elder. It never blocks.
class Mesh {
 public:
  using Hear = FunctionRef<void(const Letter&)>;

  Mesh(MemberId self, FileDescriptor listener, const Digest& key)
      : self_{self}, key_{key}, gate_{std::move(listener), credentials_of(self)} {}

  /// A letter waits for its connection.
  void send(const Member& peer, const Letter& letter) {
    Line& line = lines_[peer.id];
    line.address = peer.address;
    if (!std::exchange(line.is_wanted, true) && peer.id < self_ && !line.was_connected)
      line.caller.emplace(std::span{&peer.address, 1}, Introduction{}, credentials_of(peer.id));
    letter.append_to(line.outbox);
    line.flush();
  }

  /// Moves what it can. `waited` is the time since the last call.
  void exchange(Seconds waited, Hear hear) {
    for (Acceptor::Arrival& arrival : gate_.admit())
      unnamed_.emplace_back().connect(std::move(arrival.socket));
    for (Line& line : unnamed_) identify(line);
    std::erase_if(unnamed_, [](const Line& line) { return !line.socket.is_open(); });

    for (auto& [id, line] : lines_) {
      if (line.caller) line.connect(line.caller->advance());
      line.silence += waited;
      line.fill();
      std::span<const std::byte> rest = line.inbox;
      while (const std::optional<Letter> letter = Letter::take_from(rest)) {
        line.silence = {};
        line.is_in_doubt = false;
        hear(*letter);
      }
      line.inbox.erase(line.inbox.begin(), line.inbox.end() - std::ssize(rest));
      line.flush();
    }
  }

  /// For after a long pause of this process. Until it is heard from again, any peer may have gone
  /// on without this one, and its end proves nothing.
  void doubt_all() {
    for (auto& [id, line] : lines_) line.is_in_doubt = true;
  }

  [[nodiscard]] bool is_in_doubt(FunctionRef<bool(MemberId)> is_present) const {
    return std::any_of(lines_.begin(), lines_.end(), [&](const auto& entry) {
      return entry.second.is_in_doubt && is_present(entry.first);
    });
  }

  /// Names each peer whose connection has closed, or who has said nothing for `patience`.
  void find_lost(Seconds patience, FunctionRef<void(MemberId, Fate)> lose) {
    for (auto& [id, line] : lines_) {
      if (line.is_wanted && line.was_connected && !line.socket.is_open()) {
        if (!line.probe) line.probe.emplace(line.address);
        if (const std::optional<Fate> fate = line.probe->advance())
          lose(id, line.is_in_doubt ? Fate::silent : *fate);
      }
      if (line.is_wanted && !line.was_connected && is_gone(line))
        lose(id, line.is_in_doubt ? Fate::silent : Fate::dead);
      if (line.silence > patience) lose(id, Fate::silent);
    }
  }

  /// Forgets the others, but closes no connection that has been used: that would look like a death.
  void keep_only(FunctionRef<bool(MemberId)> is_present) {
    std::erase_if(lines_, [&](const auto& entry) {
      return !is_present(entry.first) && !(entry.second.is_wanted && entry.second.socket.is_open());
    });
  }

  /// Whether a letter to one of these has yet to reach its machine.
  [[nodiscard]] bool is_delivering(FunctionRef<bool(MemberId)> is_present) const {
    return std::any_of(lines_.begin(), lines_.end(), [&](const auto& entry) {
      const Line& line = entry.second;
      return is_present(entry.first) && line.socket.is_open() &&
             (!line.outbox.empty() || detail::is_delivering(line.socket));
    });
  }

  /// Adds what would give `exchange` something to do, and returns how long it can wait otherwise.
  [[nodiscard]] Seconds add_conditions(std::vector<pollfd>& conditions) const {
    Seconds limit = Acceptor::patience;
    gate_.add_conditions(conditions);
    for (const Line& line : unnamed_) conditions.push_back(readable(line.socket));
    for (const auto& [id, line] : lines_) {
      conditions.push_back(readable(line.socket));
      if (!line.outbox.empty()) conditions.back().events |= POLLOUT;
      if (line.caller) line.caller->add_conditions(conditions);
      if (line.probe) conditions.push_back(line.probe->has_news());
      if (line.caller || ((line.was_connected || line.is_wanted) && !line.socket.is_open()))
        limit = std::chrono::milliseconds{10};
    }
    return limit;
  }

 private:
  struct Line {
    SocketAddress address;
    std::optional<Connector> caller;
    std::optional<Probe> probe;
    FileDescriptor socket;
    std::vector<std::byte> inbox;
    std::vector<std::byte> outbox;
    Seconds silence{};
    /// The next probe is sent when `silence` reaches this.
    Seconds next_probe = std::chrono::milliseconds{250};
    bool is_wanted = false;
    bool was_connected = false;
    bool is_in_doubt = false;

    void connect(FileDescriptor connection) {
      if (!connection.is_open()) return;
      socket = std::move(connection);
      was_connected = true;
      caller.reset();
      probe.reset();
    }

    void fill() {
      std::array<std::byte, 4096> run{};
      for (Moved moved = run.size(); socket.is_open() && moved != 0;) {
        moved = receive_some(socket, run);
        if (!moved) socket = {};
        inbox.insert(inbox.end(), run.data(), run.data() + moved.value_or(0));
      }
    }

    /// An end that has closed is found by `fill`, after its last letters.
    void flush() {
      if (!socket.is_open()) return;
      const std::size_t sent = send_some(socket, outbox).value_or(outbox.size());
      outbox.erase(outbox.begin(), outbox.begin() + static_cast<std::ptrdiff_t>(sent));
    }
  };

  /// Finds a peer that has died before it could connect. A member listens before any other knows
  /// of it, so a refusal is proof.
  static bool is_gone(Line& line) {
    if (line.silence < line.next_probe) return false;
    if (!line.probe) line.probe.emplace(line.address);
    const std::optional<Fate> fate = line.probe->advance();
    if (fate == Fate::silent) {
      line.probe.reset();
      line.next_probe = 1.5 * line.silence;
    }
    return fate == Fate::dead;
  }

  /// They name the listener, so that a stale address cannot lead to another member.
  [[nodiscard]] Credentials credentials_of(MemberId listener) const {
    return Credentials::of(concat("member ", listener.nonce), key_);
  }

  /// A caller's first letter says who it is.
  void identify(Line& caller) {
    caller.fill();
    std::span<const std::byte> bytes = caller.inbox;
    const std::optional<Letter> first = Letter::take_from(bytes);
    if (!first) return;
    Line& line = lines_[first->report.sender];
    if (!std::exchange(line.was_connected, true)) {
      line.inbox = std::move(caller.inbox);
      line.socket = std::move(caller.socket);
      line.probe.reset();
    }
    caller.socket = {};
  }

  MemberId self_;
  Digest key_;
  Acceptor gate_;
  std::vector<Line> unnamed_;
  std::map<MemberId, Line> lines_;
};

}  // namespace ddp::detail
