#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/cluster/environment.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// The addresses and the credentials of a job's rendezvous.
///
/// The port may be taken, for example by torchrun. So rank 0 listens on the first free port of a
/// range, and the others try them all. That is safe only if the job has an id. Two jobs without one
/// would look alike, so the second must fail instead.
class RendezvousPoint {
 public:
  static constexpr int spare_ports = 8;

  /// `number` counts the rendezvous of this process, which may join one job after another.
  RendezvousPoint(JobEnvironment job, int number)
      : job_{std::move(job)},
        credentials_{
            Credentials::of(concat(job_.id, "\n", job_.port, "\n", number), sha256(job_.secret))} {}

  [[nodiscard]] const JobEnvironment& job() const { return job_; }
  [[nodiscard]] const Credentials& credentials() const { return credentials_; }

  [[nodiscard]] PeerInfo peer_info(std::int32_t tag = 0) const {
    const std::string host = job_.host.empty() ? host_name() : job_.host;
    return {job_.rank,     job_.size,          tag,
            job_.restarts, HostName::of(host), sha256(host + describe_machine())};
  }

  /// Returns the addresses at which rank 0 may listen, or none while its name does not resolve.
  [[nodiscard]] std::vector<SocketAddress> addresses() const {
    std::vector<SocketAddress> all;
    for (const SocketAddress& host :
         job_.address.empty() ? std::vector<SocketAddress>(1) : resolve(job_.address)) {
      for (const Port port : ports()) all.push_back(host.at(port));
    }
    return all;
  }

  /// Opens rank 0's listener. It listens on every interface unless the job is plainly on one
  /// machine, because a host's own name often resolves to loopback only on that host.
  [[nodiscard]] FileDescriptor listen() const {
    const bool has_ipv6 = tcp_socket(SocketAddress::any(true)).is_open();
    const SocketAddress host = loopback_only().value_or(SocketAddress::any(has_ipv6));
    for (const Port port : ports()) {
      if (FileDescriptor listener = try_to_listen(host.at(port)); listener.is_open())
        return listener;
    }
    throw_error(
        "rank 0 cannot listen at ", describe(),
        ", since something else does; choose another MASTER_PORT",
        job_.id.empty() ? ", or set DDP_JOB_ID, which lets a job move to the next ones" : "");
  }

  /// Returns the loopback address to listen on, or nothing if another machine may take part.
  [[nodiscard]] std::optional<SocketAddress> loopback_only() const {
    const std::string& name = job_.address;
    if (name.empty()) return SocketAddress{};
    if (name != "localhost" && !name.starts_with("127.") && name.find(':') == std::string::npos)
      return std::nullopt;
    std::optional<SocketAddress> found;
    for (const SocketAddress& address : resolve(name)) {
      if (address.is_loopback() && (!found || !address.is_ipv6())) found = address;
    }
    return found;
  }

  [[nodiscard]] std::string describe() const {
    const std::vector<Port> all = ports();
    const std::string range = all.size() > 1 ? concat("ports ", all.front(), " to ", all.back())
                                             : concat("port ", all.front());
    return concat(Quoted{job_.address.empty() ? std::string_view{"localhost"} : job_.address}, ", ",
                  range);
  }

 private:
  [[nodiscard]] std::vector<Port> ports() const {
    // The default ports lie below Linux's ephemeral ports, and below torchrun's default.
    const int first =
        job_.port != 0 ? job_.port : 20'000 + read_as<std::uint16_t>(credentials_.session) % 9000;
    const int last = job_.id.empty() ? first : first + spare_ports;
    std::vector<Port> all;
    for (int port = job_.is_port_held ? first + 1 : first; port <= last; ++port)
      all.push_back(static_cast<Port>(port > 65'535 ? port - 1000 : port));
    return all;
  }

  JobEnvironment job_;
  Credentials credentials_;
};

/// Rank 0's reply to each rank at the end of a rendezvous. Unless it holds an error, the rank table
/// follows: the machine of each rank, and then the name of each machine.
struct RendezvousReply {
  using ErrorText = WireText<510>;

  ErrorText error{};
  /// The address at which the other ranks can reach the receiver.
  SocketAddress address{};
  std::uint32_t machines = 0;
  /// The highest count of restarts among the ranks.
  std::int32_t restarts = 0;

  /// Returns the size of the rank table. Throws if it is impossible for `ranks` ranks.
  [[nodiscard]] std::size_t table_bytes(int ranks) const {
    if (machines < 1 || machines > static_cast<std::uint32_t>(ranks))
      throw_error("rank 0 sent a rank table of ", machines, " machines for ", ranks, " ranks");
    return static_cast<std::size_t>(ranks) * sizeof(int) + machines * sizeof(HostName);
  }
};
static_assert(std::has_unique_object_representations_v<RendezvousReply>, "it is sent as it is");

inline std::vector<std::byte> encode_rank_table(const Topology& topology) {
  const std::span<const std::byte> machines = std::as_bytes(std::span{topology.machines});
  std::vector<std::byte> table(machines.size() + topology.hosts.size() * sizeof(HostName));
  copy_bytes(machines, table.data());
  for (std::size_t i = 0; i < topology.hosts.size(); ++i)
    copy_bytes(bytes_of(HostName::of(topology.hosts[i])),
               &table[machines.size() + i * sizeof(HostName)]);
  return table;
}

/// Requires that `table` has `reply.table_bytes(ranks)` bytes.
inline Topology decode_rank_table(const RendezvousReply& reply, int ranks,
                                  std::span<const std::byte> table) {
  Topology topology{.machines = {}};
  const std::span<const std::byte> names =
      table.subspan(static_cast<std::size_t>(ranks) * sizeof(int));
  for (std::size_t rank = 0; rank < static_cast<std::size_t>(ranks); ++rank) {
    const auto machine = read_as<std::uint32_t>(table, rank);
    if (machine > topology.hosts.size() || machine >= reply.machines)
      throw_error("rank 0 sent a rank table with rank ", rank, " on machine ", machine);
    if (machine == topology.hosts.size())
      topology.hosts.push_back(read_as<HostName>(names, machine).text());
    topology.machines.push_back(static_cast<int>(machine));
  }
  return topology;
}

/// Each rank has two connections to rank 0.
inline constexpr std::int32_t heartbeat_tag = 0;
inline constexpr std::int32_t data_tag = 1;

/// Rank 0's side of a rendezvous.
class RendezvousServer {
 public:
  RendezvousServer(const RendezvousPoint& point, Seconds timeout)
      : point_{&point}, timeout_{timeout}, slots_(static_cast<std::size_t>(point.job().size)) {
    slots_.front().peer_info = point.peer_info();
    allow_more_open_files(2 * slots_.size() + Acceptor::max_pending);
  }

  /// Waits for all ranks. If that fails, the ranks that have connected are sent the error.
  Membership run() {
    if (slots_.size() > 1) accept_all();
    Membership member{
        .size = point_->job().size, .topology = make_topology(), .endpoint = {own_address_}};
    for (const RankSlot& slot : slots_)
      member.restarts = std::max(member.restarts, slot.peer_info.restarts);
    const std::vector<std::byte> table = encode_rank_table(member.topology);
    for (int rank = 1; rank < member.size; ++rank) {
      RankSlot& slot = slots_[static_cast<std::size_t>(rank)];
      // A rank that connected through loopback is on this machine, and is reached as this one is.
      const RendezvousReply reply{
          .address = slot.address.is_loopback() ? own_address_ : slot.address,
          .machines = static_cast<std::uint32_t>(member.topology.hosts.size()),
          .restarts = member.restarts};
      // If a rank has died since it connected, the watchdog finds that and aborts the job.
      if (transfer_within(timeout_, slot.sockets[data_tag], bytes_of(reply)))
        transfer_within(timeout_, slot.sockets[data_tag], std::span{table});
      member.heartbeat_links.push_back({rank, std::move(slot.sockets[heartbeat_tag])});
      member.data_links.push_back({rank, std::move(slot.sockets[data_tag])});
    }
    return member;
  }

 private:
  static constexpr Seconds linger_time = std::chrono::milliseconds{500};

  struct RankSlot {
    PeerInfo peer_info;
    SocketAddress address;
    std::array<FileDescriptor, 2> sockets;
  };

  /// If another job without an id has the port, its rank 0 would take this job's other ranks for
  /// its own. So this connects to it as a second rank 0, which makes both jobs fail.
  [[nodiscard]] FileDescriptor listen() const {
    try {
      return point_->listen();
    } catch (const Error&) {
      if (!point_->job().id.empty()) throw;
      Connector connector{point_->addresses(), point_->peer_info(), point_->credentials()};
      for (const Stopwatch watch;
           watch.elapsed() < 2 * linger_time && !connector.advance().is_open();)
        wait_briefly_for(connector);
      throw;
    }
  }

  void accept_all() {
    Acceptor acceptor{listen(), point_->credentials()};
    std::vector<Acceptor::Accepted> batch;
    try {
      std::size_t missing = 2 * (slots_.size() - 1);
      for (const Stopwatch watch; missing > 0; missing -= batch.size()) {
        if (watch.elapsed() > timeout_)
          throw_error(describe_absent(), " not come to ", point_->describe(), " within ",
                      timeout_.count(), " s");
        wait_briefly_for(acceptor);
        batch = acceptor.accept();
        for (Acceptor::Accepted& accepted : batch) add_connection(accepted);
      }
    } catch (const Error& error) {
      reject_all(acceptor, std::move(batch),
                 {.error = RendezvousReply::ErrorText::of(error.what())});
      throw;
    }
  }

  /// Keeps accepting for a moment, since the rank at fault has yet to make its second connection.
  void reject_all(Acceptor& acceptor, std::vector<Acceptor::Accepted> batch,
                  const RendezvousReply& rejection) const {
    for (const RankSlot& slot : slots_) send_some(slot.sockets[data_tag], bytes_of(rejection));
    for (const Stopwatch watch; watch.elapsed() < linger_; batch = acceptor.accept()) {
      for (const Acceptor::Accepted& accepted : batch)
        send_some(accepted.socket, bytes_of(rejection));
      wait_briefly_for(acceptor);
    }
  }

  void add_connection(Acceptor::Accepted& accepted) {
    const PeerInfo& peer = accepted.peer_info;
    const std::string who = concat("rank ", peer.rank, " on host ", peer.host.text());
    if (peer.rank == 0) {
      linger_ = 10 * linger_time;  // The ranks of both jobs have yet to connect.
      throw_error(
          "a second ", who, " has come to ", point_->describe(),
          ", so two jobs cannot be told apart; give each its own DDP_JOB_ID or MASTER_PORT");
    }
    if (peer.size != std::ssize(slots_) || peer.rank < 1 || peer.rank >= peer.size ||
        (peer.tag != heartbeat_tag && peer.tag != data_tag)) {
      throw_error("the ranks differ: rank 0 has a world size of ", slots_.size(), ", but ", who,
                  " has ", peer.size);
    }
    RankSlot& slot = slots_[static_cast<std::size_t>(peer.rank)];
    FileDescriptor& socket = slot.sockets[static_cast<std::size_t>(peer.tag)];
    if (socket.is_open())
      throw_error(who, " has the rank of a process on host ", slot.peer_info.host.text());
    slot.peer_info = peer;
    slot.address = SocketAddress::of(accepted.socket, ::getpeername).value_or(SocketAddress{});
    if (own_address_.is_loopback())
      own_address_ = SocketAddress::of(accepted.socket).value_or(SocketAddress{});
    socket = std::move(accepted.socket);
  }

  [[nodiscard]] std::string describe_absent() const {
    constexpr int most_named = 16;
    std::string names;
    int count = 0;
    for (std::size_t rank = 1; rank < slots_.size(); ++rank) {
      if (!slots_[rank].sockets[data_tag].is_open() && ++count <= most_named)
        names += concat(count > 1 ? ", rank " : "rank ", rank);
    }
    return concat(names, count > most_named ? concat(" and ", count - most_named, " more") : "",
                  count > 1 ? " have" : " has");
  }

  [[nodiscard]] Topology make_topology() const {
    Topology topology{.machines = {}};
    std::map<Digest, int> numbers;
    for (const RankSlot& slot : slots_) {
      const auto [machine, is_new] =
          numbers.try_emplace(slot.peer_info.machine, static_cast<int>(numbers.size()));
      if (is_new) topology.hosts.push_back(slot.peer_info.host.text());
      topology.machines.push_back(machine->second);
    }
    return topology;
  }

  const RendezvousPoint* point_;
  Seconds timeout_;
  std::vector<RankSlot> slots_;
  SocketAddress own_address_;
  Seconds linger_ = linger_time;
};

/// Makes one connection to rank 0, whose name may resolve only once its machine is up.
inline FileDescriptor connect_to_root(const RendezvousPoint& point,
                                      std::vector<SocketAddress> addresses, std::int32_t tag,
                                      Seconds timeout) {
  const Stopwatch watch;
  for (; addresses.empty(); addresses = point.addresses()) {
    if (watch.elapsed() > timeout)
      throw_error("cannot find rank 0 at ", point.describe(), ": the name does not resolve");
    std::this_thread::sleep_for(std::chrono::milliseconds{250});
  }
  std::optional<Stopwatch> since_refusal;
  for (Connector connector{addresses, point.peer_info(tag), point.credentials()};;
       wait_briefly_for(connector)) {
    if (FileDescriptor socket = connector.advance(); socket.is_open()) return socket;
    const bool is_late = watch.elapsed() > timeout;
    if (connector.was_refused()) {
      const std::string refusal =
          concat("rank 0 at ", point.describe(), " has refused rank ", point.job().rank,
                 "; DDP_SECRET must be the same on every rank, or else the file ~/.ddp/secret");
      // The refusal may have come from another job, so this keeps trying for a while.
      if (is_late || (since_refusal && since_refusal->elapsed() > timeout / 10))
        throw Error{refusal};
      if (!since_refusal) {
        warn(refusal);
        since_refusal.emplace();
      }
    }
    if (is_late)
      throw_error("rank 0 has not answered at ", point.describe(), " within ", timeout.count(),
                  " s");
  }
}

/// The other ranks' side of a rendezvous.
inline Membership join_rendezvous(const RendezvousPoint& point, Seconds timeout) {
  Membership member{.rank = point.job().rank, .size = point.job().size};
  FileDescriptor heartbeats = connect_to_root(point, point.addresses(), heartbeat_tag, timeout);
  const std::optional<SocketAddress> root = SocketAddress::of(heartbeats, ::getpeername);
  FileDescriptor data =
      connect_to_root(point, root ? std::vector{*root} : point.addresses(), data_tag, timeout);

  const auto receive = [&](std::span<std::byte> bytes) {
    // Rank 0 began to wait earlier, so its list of missing ranks arrives before this times out.
    if (!transfer_within(timeout + std::chrono::seconds{2}, data, bytes))
      throw_error("rank 0 at ", point.describe(), " has left before all ranks had come");
  };
  RendezvousReply reply;
  receive(writable_bytes_of(reply));
  if (const std::string error = reply.error.text(); !error.empty()) throw Error{error};
  std::vector<std::byte> table(reply.table_bytes(member.size));
  receive(table);
  member.restarts = reply.restarts;
  member.endpoint.address = reply.address;
  member.topology = decode_rank_table(reply, member.size, table);
  member.heartbeat_links.push_back({0, std::move(heartbeats)});
  member.data_links.push_back({0, std::move(data)});
  return member;
}

/// Returns when all ranks of the job have connected. Nothing listens afterwards.
inline Membership join_job(const JobEnvironment& job, Seconds timeout, int rendezvous_number = 0) {
  const RendezvousPoint point{job, rendezvous_number};
  const std::optional<SocketAddress> chosen = job.chosen_address();
  if (job.size > 1 && job.secret.empty()) {
    const std::string cause =
        concat("DDP_SECRET is not set, and there is no key file (", job.key_file_error, ")");
    if (!point.loopback_only() || (chosen && !chosen->is_loopback()))
      throw_error(cause, "; a job that can be reached over a network needs one of them");
    if (job.rank == 0) warn(concat(cause, ", so anyone on this machine could join the job"));
  }
  Membership member =
      job.rank == 0 ? RendezvousServer{point, timeout}.run() : join_rendezvous(point, timeout);
  member.endpoint = {chosen.value_or(member.endpoint.address).at(0), point.credentials().key};
  return member;
}

inline int next_rendezvous_number() {
  static std::atomic<int> count = 0;
  return count++;
}

/// Joins the job that the environment describes, if there is one.
inline std::optional<Membership> join_from_environment(std::int64_t ranks, Seconds timeout) {
  const std::optional<JobEnvironment> job = EnvironmentReader{}.read(ranks);
  if (!job) return std::nullopt;
  return join_job(*job, timeout, next_rendezvous_number());
}

}  // namespace ddp::detail
