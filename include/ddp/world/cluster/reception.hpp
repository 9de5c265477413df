#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/acceptor.hpp"
#include "ddp/world/cluster/connector.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/cluster/messages.hpp"
#include "ddp/world/cluster/roster.hpp"
#include "ddp/world/cluster/venue.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// Each rank has two connections to rank 0.
inline constexpr std::int32_t heartbeat_line = 0;
inline constexpr std::int32_t data_line = 1;

/// Rank 0's side of a meeting.
class Reception {
 public:
  Reception(const Venue& venue, Seconds timeout)
      : venue_{&venue}, timeout_{timeout}, seats_(static_cast<std::size_t>(venue.job().size)) {
    seats_.front().introduction = venue.introduction();
    allow_more_open_files(2 * seats_.size() + Acceptor::max_pending);
  }

  /// If the meeting fails, those who have come hear why.
  Membership hold() {
    if (seats_.size() > 1) await_everyone();
    Membership member{.size = venue_->job().size, .topology = survey()};
    for (const Seat& seat : seats_)
      member.restarts = std::max(member.restarts, seat.introduction.restarts);
    const std::vector<std::byte> roster = encode_roster(member.topology);
    for (int rank = 1; rank < member.size; ++rank) {
      Seat& seat = seats_[static_cast<std::size_t>(rank)];
      const Welcome welcome{.address = reachable(seat.address, member.topology),
                            .machines = static_cast<std::uint32_t>(member.topology.hosts.size()),
                            .restarts = member.restarts};
      // A rank that has gone since is found by the watchdog, which tells the others.
      if (move_within(timeout_, seat.lines[data_line], bytes_of(welcome)))
        move_within(timeout_, seat.lines[data_line], std::span{roster});
      member.heartbeat_links.push_back({rank, std::move(seat.lines[heartbeat_line])});
      member.data_links.push_back({rank, std::move(seat.lines[data_line])});
    }
    return member;
  }

 private:
  static constexpr Seconds closing_time = std::chrono::milliseconds{500};

  struct Seat {
    Introduction introduction;
    SocketAddress address;
    std::array<FileDescriptor, 2> lines;
  };

  /// If another job without a name has the port, its rank 0 would take this job's other ranks for
  /// its own. So it is told that there are two.
  [[nodiscard]] FileDescriptor listen() const {
    try {
      return venue_->listen();
    } catch (const Error&) {
      if (!venue_->job().id.empty()) throw;
      Connector caller{venue_->addresses(), venue_->introduction(), venue_->credentials()};
      for (const Stopwatch watch;
           watch.elapsed() < 2 * closing_time && !caller.advance().is_open();)
        nap_on(caller);
      throw;
    }
  }

  void await_everyone() {
    Acceptor gate{listen(), venue_->credentials()};
    std::vector<Acceptor::Arrival> arrivals;
    try {
      std::size_t missing = 2 * (seats_.size() - 1);
      for (const Stopwatch watch; missing > 0; missing -= arrivals.size()) {
        if (watch.elapsed() > timeout_)
          throw_error(describe_absent(), " not come to ", venue_->describe(), " within ",
                      timeout_.count(), " s");
        nap_on(gate);
        arrivals = gate.admit();
        for (Acceptor::Arrival& arrival : arrivals) seat(arrival);
      }
    } catch (const Error& error) {
      turn_away(gate, std::move(arrivals), {.complaint = Welcome::Complaint::of(error.what())});
      throw;
    }
  }

  /// The gate stays open a little, since the rank at fault has a second line to connect.
  void turn_away(Acceptor& gate, std::vector<Acceptor::Arrival> arrivals,
                 const Welcome& refusal) const {
    for (const Seat& seat : seats_) send_some(seat.lines[data_line], bytes_of(refusal));
    for (const Stopwatch watch; watch.elapsed() < closing_; arrivals = gate.admit()) {
      for (const Acceptor::Arrival& arrival : arrivals)
        send_some(arrival.socket, bytes_of(refusal));
      nap_on(gate);
    }
  }

  void seat(Acceptor::Arrival& arrival) {
    const Introduction& caller = arrival.introduction;
    const std::string who = concat("rank ", caller.rank, " on host ", caller.host.text());
    if (caller.rank == 0) {
      closing_ = 10 * closing_time;  // The ranks of both jobs are still to come.
      throw_error(
          "a second ", who, " has come to ", venue_->describe(),
          ", so two jobs cannot be told apart; give each its own DDP_JOB_ID or MASTER_PORT");
    }
    if (caller.size != std::ssize(seats_) || caller.rank < 1 || caller.rank >= caller.size ||
        (caller.line != heartbeat_line && caller.line != data_line)) {
      throw_error("the ranks differ: rank 0 has a world size of ", seats_.size(), ", but ", who,
                  " has ", caller.size);
    }
    Seat& taken = seats_[static_cast<std::size_t>(caller.rank)];
    FileDescriptor& line = taken.lines[static_cast<std::size_t>(caller.line)];
    if (line.is_open())
      throw_error(who, " has the rank of a process on host ", taken.introduction.host.text());
    taken.introduction = caller;
    taken.address = SocketAddress::of(arrival.socket, ::getpeername).value_or(SocketAddress{});
    if (own_address_.is_loopback())
      own_address_ = SocketAddress::of(arrival.socket).value_or(SocketAddress{});
    line = std::move(arrival.socket);
  }

  [[nodiscard]] std::string describe_absent() const {
    constexpr int most_named = 16;
    std::string names;
    int count = 0;
    for (std::size_t rank = 1; rank < seats_.size(); ++rank) {
      if (!seats_[rank].lines[data_line].is_open() && ++count <= most_named)
        names += concat(count > 1 ? ", rank " : "rank ", rank);
    }
    return concat(names, count > most_named ? concat(" and ", count - most_named, " more") : "",
                  count > 1 ? " have" : " has");
  }

  [[nodiscard]] Topology survey() const {
    Topology topology{.machines = {}, .address = own_address_};
    std::map<Digest, int> numbers;
    for (const Seat& seat : seats_) {
      const auto [machine, is_new] =
          numbers.try_emplace(seat.introduction.machine, static_cast<int>(numbers.size()));
      if (is_new) topology.hosts.push_back(seat.introduction.host.text());
      topology.machines.push_back(machine->second);
    }
    return topology;
  }

  /// A rank that came through loopback is on this machine, and is reached as this one is.
  static SocketAddress reachable(const SocketAddress& seen, const Topology& own) {
    return seen.is_loopback() ? own.address : seen;
  }

  const Venue* venue_;
  Seconds timeout_;
  std::vector<Seat> seats_;
  SocketAddress own_address_;
  Seconds closing_ = closing_time;
};

}  // namespace ddp::detail
