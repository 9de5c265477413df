#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/connector.hpp"
#include "ddp/world/cluster/environment.hpp"
#include "ddp/world/cluster/messages.hpp"
#include "ddp/world/cluster/reception.hpp"
#include "ddp/world/cluster/roster.hpp"
#include "ddp/world/cluster/venue.hpp"
#include "ddp/world/membership.hpp"

namespace ddp::detail {

/// Connects one line to rank 0. Its name may begin to resolve only once its machine is up.
inline FileDescriptor call_reception(const Venue& venue, std::vector<SocketAddress> addresses,
                                     std::int32_t line, Seconds timeout) {
  const Stopwatch watch;
  for (; addresses.empty(); addresses = venue.addresses()) {
    if (watch.elapsed() > timeout)
      throw_error("cannot find rank 0 at ", venue.describe(), ": the name does not resolve");
    std::this_thread::sleep_for(std::chrono::milliseconds{250});
  }
  std::optional<Stopwatch> since_refusal;
  for (Connector caller{addresses, venue.introduction(line), venue.credentials()};;
       nap_on(caller)) {
    if (FileDescriptor socket = caller.advance(); socket.is_open()) return socket;
    const bool is_late = watch.elapsed() > timeout;
    if (caller.was_refused()) {
      const std::string refusal =
          concat("rank 0 at ", venue.describe(), " has refused rank ", venue.job().rank,
                 "; DDP_SECRET must be the same on every rank, or else the file ~/.ddp/secret");
      // It may have been another job's, so the call goes on for a while.
      if (is_late || (since_refusal && since_refusal->elapsed() > timeout / 10))
        throw Error{refusal};
      if (!since_refusal) {
        warn(refusal);
        since_refusal.emplace();
      }
    }
    if (is_late)
      throw_error("rank 0 has not answered at ", venue.describe(), " within ", timeout.count(),
                  " s");
  }
}

/// The other ranks' side of a meeting.
inline Membership attend(const Venue& venue, Seconds timeout) {
  Membership member{.rank = venue.job().rank, .size = venue.job().size};
  FileDescriptor beats = call_reception(venue, venue.addresses(), heartbeat_line, timeout);
  const std::optional<SocketAddress> hub = SocketAddress::of(beats, ::getpeername);
  FileDescriptor data =
      call_reception(venue, hub ? std::vector{*hub} : venue.addresses(), data_line, timeout);

  const auto receive = [&](std::span<std::byte> bytes) {
    // Rank 0 began to wait earlier, so its account of who is missing comes in time.
    if (!move_within(timeout + std::chrono::seconds{2}, data, bytes))
      throw_error("rank 0 at ", venue.describe(), " has left before all ranks had come");
  };
  Welcome welcome;
  receive(writable_bytes_of(welcome));
  if (const std::string complaint = welcome.complaint.text(); !complaint.empty())
    throw Error{complaint};
  std::vector<std::byte> roster(welcome.roster_bytes(member.size));
  receive(roster);
  member.restarts = welcome.restarts;
  member.topology = decode_roster(welcome, member.size, roster);
  member.heartbeat_links.push_back({0, std::move(beats)});
  member.data_links.push_back({0, std::move(data)});
  return member;
}

/// Returns when all ranks of the job have met. Nothing listens afterwards.
inline Membership join_job(const JobEnvironment& job, Seconds timeout, int meeting_number = 0) {
  const Venue venue{job, meeting_number};
  std::optional<SocketAddress> chosen;
  if (!job.interface.empty()) chosen = address_of_interface(job.interface);
  if (job.size > 1 && job.secret.empty()) {
    const std::string cause =
        concat("DDP_SECRET is not set, and there is no key file (", job.key_file_error, ")");
    if (!venue.loopback_only() || (chosen && !chosen->is_loopback()))
      throw_error(cause, "; a job that can be reached over a network needs one of them");
    if (job.rank == 0) warn(concat(cause, ", so anyone on this machine could join the job"));
  }
  Membership member = job.rank == 0 ? Reception{venue, timeout}.hold() : attend(venue, timeout);
  member.topology.address = chosen.value_or(member.topology.address).at(0);
  member.topology.key = venue.credentials().key;
  return member;
}

inline int next_meeting_number() {
  static std::atomic<int> meetings = 0;
  return meetings++;
}

/// Joins the job that the environment describes, if there is one.
inline std::optional<Membership> join_from_environment(std::int64_t ranks, Seconds timeout) {
  const std::optional<JobEnvironment> job = EnvironmentReader{}.read(ranks);
  if (!job) return std::nullopt;
  return join_job(*job, timeout, next_meeting_number());
}

}  // namespace ddp::detail
