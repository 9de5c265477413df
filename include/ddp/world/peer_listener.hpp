#pragma once

#include <poll.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/cluster/handshake.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// A rank's one listening socket, which its world and all its groups share. A thread accepts the
/// peers that prove the job's key, so a connection succeeds whatever the program is doing.
class PeerListener {
 public:
  /// `job` belongs to the world of all ranks. A job on one machine may never need a connection, so
  /// it can do without a socket.
  PeerListener(Supervisor& job, const Endpoint& own)
      : PeerListener{job, own.key, job.size() > 1 ? try_to_listen(own.address) : FileDescriptor{}} {
  }

  PeerListener(const PeerListener&) = delete;
  PeerListener& operator=(const PeerListener&) = delete;

  ~PeerListener() {
    stop_.set();
    if (thread_.joinable()) thread_.join();
  }

  /// Returns an address with port 0 if there is no socket.
  [[nodiscard]] const SocketAddress& address() const { return address_; }

  /// The credentials name the listener, so that a wrong address cannot lead to another rank.
  [[nodiscard]] Credentials credentials_of(int job_rank) const {
    return Credentials::of(job_->topology().describe(job_rank), key_);
  }

  /// Returns a new number for `PeerInfo::world`.
  std::int32_t add_world() { return ++worlds_; }

  /// Closes the connections of a world that nobody has taken.
  void remove_world(std::int32_t world) {
    const std::lock_guard lock{mutex_};
    std::erase_if(accepted_, [&](const auto& old) { return std::get<0>(old.first) == world; });
  }

  /// Waits briefly for a peer's connection. The result is closed if that has not come.
  FileDescriptor take(const PeerInfo& peer) {
    std::unique_lock lock{mutex_};
    if (!accepted_one_.wait_for(lock, Wait::nap, [&] { return accepted_.contains(key_of(peer)); }))
      return {};
    return std::move(accepted_.extract(key_of(peer)).mapped());
  }

 private:
  using Key = std::tuple<std::int32_t, std::int32_t, std::int32_t>;

  PeerListener(Supervisor& job, const Digest& key, FileDescriptor socket)
      : job_{&job},
        key_{key},
        address_{SocketAddress::of(socket).value_or(SocketAddress{})},
        acceptor_{std::move(socket), credentials_of(job.rank())} {
    if (job.size() > 1) thread_ = start_helper_thread("ddp-listen", [this] { run(); });
  }

  static Key key_of(const PeerInfo& peer) { return {peer.world, peer.rank, peer.tag}; }

  void run() {
    try {
      for (std::vector<pollfd> conditions;;) {
        conditions.assign({stop_.is_set()});
        acceptor_.add_conditions(conditions);
        sleep_until_any(conditions, Acceptor::timeout);
        if (conditions.front().revents != 0) return;
        for (auto& [peer, socket] : acceptor_.accept()) {
          const std::lock_guard lock{mutex_};
          accepted_[key_of(peer)] = std::move(socket);
          accepted_one_.notify_all();
        }
      }
    } catch (...) {
      job_->report(describe_current_exception(job_->name()));
    }
  }

  Supervisor* job_;
  Digest key_;
  SocketAddress address_;
  Acceptor acceptor_;
  std::atomic<std::int32_t> worlds_ = 0;

  std::mutex mutex_;
  std::condition_variable accepted_one_;
  std::map<Key, FileDescriptor> accepted_;
  Event stop_;
  std::thread thread_;
};

}  // namespace ddp::detail
