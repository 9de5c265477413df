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
#include "ddp/world/cluster/acceptor.hpp"
#include "ddp/world/cluster/connector.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/cluster/messages.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Connects any two ranks of a world over TCP, when they first need it. A thread lets in the
/// callers who prove the job's secret, so a call gets through whatever its peer is doing.
class ConnectionPool {
 public:
  /// Tells apart the connections between two ranks.
  using Line = std::int32_t;

  /// Collective.
  ConnectionPool(Supervisor& supervisor, ControlPlane& star)
      : ConnectionPool{supervisor, star,
                       supervisor.size() > 1 ? try_to_listen(supervisor.topology().address)
                                             : FileDescriptor{}} {}

  ConnectionPool(const ConnectionPool&) = delete;
  ConnectionPool& operator=(const ConnectionPool&) = delete;

  ~ConnectionPool() {
    stop_.set();
    if (thread_.joinable()) thread_.join();
  }

  /// Every rank takes the same lines in the same order, even those that it will not use.
  Line next_line() { return ++lines_; }

  Link call(int peer, Line line) {
    const SocketAddress& address = addresses_[static_cast<std::size_t>(peer)];
    if (address.port == 0) fail_to_reach(peer, ", which cannot listen at its address");
    Connector caller{
        {&address, 1}, {.rank = supervisor_->rank(), .line = line}, credentials_of(peer)};
    LapTimer timer;
    for (Seconds waited{};; nap_on(caller)) {
      if (FileDescriptor socket = caller.advance(); socket.is_open())
        return {peer, std::move(socket)};
      supervisor_->check_wait(waited += timer.lap(longest_lap));
      // A peer that is frozen or cut off is named by the watchdog first.
      if (waited > supervisor_->timeout() + longest_lap)
        fail_to_reach(peer, concat(" at ", address));
    }
  }

  /// Waits for the peer to call.
  Link answer(int peer, Line line) {
    LapTimer timer;
    for (Seconds waited{};; supervisor_->check_wait(waited += timer.lap(longest_lap))) {
      supervisor_->stall_timer().note_wait(waited);
      std::unique_lock lock{mutex_};
      if (has_news_.wait_for(lock, Wait::nap, [&] { return arrived_.contains({peer, line}); }))
        return {peer, std::move(arrived_.extract({peer, line}).mapped())};
    }
  }

 private:
  static constexpr Seconds longest_lap = std::chrono::seconds{1};

  /// A job on one machine may never need a connection, so it can do without a listener.
  ConnectionPool(Supervisor& supervisor, ControlPlane& star, FileDescriptor listener)
      : supervisor_{&supervisor},
        addresses_{share(star, SocketAddress::of(listener).value_or(SocketAddress{}))},
        gate_{std::move(listener), credentials_of(supervisor.rank())} {
    if (supervisor.size() > 1) thread_ = start_helper_thread("ddp-listen", [this] { run(); });
  }

  static std::vector<SocketAddress> share(ControlPlane& star, const SocketAddress& own) {
    std::vector<SocketAddress> all;
    for (const auto part : star.gather({.name = "connect"}, bytes_of(own)))
      all.push_back(read_as<SocketAddress>(part));
    return all;
  }

  /// They name the listener, so that a wrong address cannot lead to another rank of the job.
  [[nodiscard]] Credentials credentials_of(int listener) const {
    const Topology& topology = supervisor_->topology();
    return Credentials::of(topology.describe(listener), topology.key);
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
        gate_.add_conditions(conditions);
        sleep_until_any(conditions, Acceptor::patience);
        if (conditions.front().revents != 0) return;
        for (auto& [caller, socket] : gate_.admit()) {
          const std::lock_guard lock{mutex_};
          arrived_[{caller.rank, caller.line}] = std::move(socket);
          has_news_.notify_all();
        }
      }
    } catch (...) {
      supervisor_->report(describe_current_exception(supervisor_->name()));
    }
  }

  Supervisor* supervisor_;
  std::vector<SocketAddress> addresses_;  // By rank.
  Acceptor gate_;
  Line lines_ = 0;
  std::mutex mutex_;
  std::condition_variable has_news_;
  std::map<std::pair<int, Line>, FileDescriptor> arrived_;
  Event stop_;
  std::thread thread_;
};

}  // namespace ddp::detail
