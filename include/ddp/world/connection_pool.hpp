#pragma once

#include <poll.h>

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Connects any two ranks of a world over TCP, when they first need it. A thread accepts the peers
/// that prove the job's key, so a connection succeeds whatever the program is doing.
class ConnectionPool {
 public:
  /// A tag that tells apart the connections between two ranks.
  using Line = std::int32_t;

  /// The constructor is collective.
  ConnectionPool(Supervisor& supervisor, ControlPlane& control_plane, const Endpoint& own)
      : ConnectionPool{supervisor, control_plane, own.key,
                       supervisor.size() > 1 ? try_to_listen(own.address) : FileDescriptor{}} {}

  ConnectionPool(const ConnectionPool&) = delete;
  ConnectionPool& operator=(const ConnectionPool&) = delete;

  ~ConnectionPool() {
    stop_.set();
    if (thread_.joinable()) thread_.join();
  }

  /// Returns a new tag. Every rank must take the same tags in order, even those that it won't use.
  Line next_line() { return ++lines_; }

  [[nodiscard]] const SocketAddress& address_of(int rank) const {
    return addresses_[static_cast<std::size_t>(rank)];
  }

  /// Connects to `peer`.
  Link call(int peer, Line line) {
    const SocketAddress& address = address_of(peer);
    if (address.port == 0) fail_to_reach(peer, ", which cannot listen at its address");
    Connector connector{
        {&address, 1}, {.rank = supervisor_->rank(), .tag = line}, credentials_of(peer)};
    LapTimer timer;
    for (Seconds waited{};; wait_briefly_for(connector)) {
      if (FileDescriptor socket = connector.advance(); socket.is_open())
        return {peer, std::move(socket)};
      supervisor_->check_wait(waited += timer.lap(longest_lap));
      // A peer that is frozen or cut off is named by the watchdog first.
      if (waited > supervisor_->timeout() + longest_lap)
        fail_to_reach(peer, concat(" at ", address));
    }
  }

  /// Waits until `peer` has connected.
  Link answer(int peer, Line line) {
    LapTimer timer;
    for (Seconds waited{};; supervisor_->check_wait(waited += timer.lap(longest_lap))) {
      supervisor_->stall_timer().note_wait(waited);
      std::unique_lock lock{mutex_};
      if (accepted_one_.wait_for(lock, Wait::nap, [&] { return accepted_.contains({peer, line}); }))
        return {peer, std::move(accepted_.extract({peer, line}).mapped())};
    }
  }

 private:
  static constexpr Seconds longest_lap = std::chrono::seconds{1};

  /// A job on one machine may never need a connection, so it can do without a listener.
  ConnectionPool(Supervisor& supervisor, ControlPlane& control_plane, const Digest& key,
                 FileDescriptor listener)
      : supervisor_{&supervisor},
        key_{key},
        addresses_{exchange(control_plane, SocketAddress::of(listener).value_or(SocketAddress{}))},
        acceptor_{std::move(listener), credentials_of(supervisor.rank())} {
    if (supervisor.size() > 1) thread_ = start_helper_thread("ddp-listen", [this] { run(); });
  }

  static std::vector<SocketAddress> exchange(ControlPlane& control_plane,
                                             const SocketAddress& own) {
    std::vector<SocketAddress> all;
    for (const auto part : control_plane.gather({.name = "connect"}, bytes_of(own)))
      all.push_back(read_as<SocketAddress>(part));
    return all;
  }

  /// The credentials name the listener, so that a wrong address cannot lead to another rank.
  [[nodiscard]] Credentials credentials_of(int listener) const {
    return Credentials::of(supervisor_->topology().describe(listener), key_);
  }

  [[noreturn]] void fail_to_reach(int peer, std::string_view detail) const {
    supervisor_->fail(concat(supervisor_->name(), " cannot reach ",
                             supervisor_->topology().describe(peer), detail,
                             "; check the firewall, or set DDP_SOCKET_IFNAME"));
  }

  void run() {
    try {
      for (std::vector<pollfd> conditions;;) {
        conditions.assign({stop_.is_set()});
        acceptor_.add_conditions(conditions);
        sleep_until_any(conditions, Acceptor::timeout);
        if (conditions.front().revents != 0) return;
        for (auto& [peer, socket] : acceptor_.accept()) {
          const std::lock_guard lock{mutex_};
          accepted_[{peer.rank, peer.tag}] = std::move(socket);
          accepted_one_.notify_all();
        }
      }
    } catch (...) {
      supervisor_->report(describe_current_exception(supervisor_->name()));
    }
  }

  Supervisor* supervisor_;
  Digest key_;
  std::vector<SocketAddress> addresses_;
  Acceptor acceptor_;
  Line lines_ = 0;
  std::mutex mutex_;
  std::condition_variable accepted_one_;
  std::map<std::pair<int, Line>, FileDescriptor> accepted_;
  Event stop_;
  std::thread thread_;
};

}  // namespace ddp::detail
