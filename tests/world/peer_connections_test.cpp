// How the members of an elastic job tell a death from a broken connection.
#include "ddp/world/elastic/peer_connections.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include <doctest/doctest.h>

#include "ddp/world/elastic/join.hpp"
#include "ddp/world/elastic_context.hpp"

#include "tests/support/checks.hpp"

namespace {

using namespace ddp::detail;

/// Two members that have heard from each other.
class Pair {
 public:
  Pair() {
    own_.send(theirs_.self, {{ours_.self.id}});
    peer_->send(ours_.self, {{theirs_.self.id}});
    while (messages_ < 2) poll_once();
  }

  void end_peer() { peer_.reset(); }
  void pause() { own_.suspect_all(); }

  /// Breaks the connection that the peer has accepted, as a router might.
  void break_connection() const {
    for (int file = 0; file < 1024; ++file) {
      const int copy = ::dup(file);
      if (copy < 0) continue;
      const FileDescriptor socket{copy, "copy a socket"};
      if (SocketAddress::of(socket, ::getpeername) == theirs_.self.address)
        ::shutdown(file, SHUT_RDWR);
    }
  }

  Liveness await_loss() {
    while (liveness_ == Liveness::present) poll_once();
    return liveness_;
  }

 private:
  void poll_once() {
    const auto count = [&](const MembershipMessage& /*message*/) { ++messages_; };
    own_.exchange({}, count);
    if (peer_) peer_->exchange({}, count);
    own_.find_lost(Seconds::max(),
                   [&](MemberId /*peer*/, Liveness liveness) { liveness_ = liveness; });
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }

  JoinState theirs_ = JoinState::of({});
  JoinState ours_ = JoinState::of({.id = {.first_rank = 1}});
  PeerConnections own_{ours_.self.id, std::move(ours_.peer_listener), {}};
  std::optional<PeerConnections> peer_{std::in_place, theirs_.self.id,
                                       std::move(theirs_.peer_listener), Digest{}};
  int messages_ = 0;
  Liveness liveness_ = Liveness::present;
};

TEST_CASE("a peer that has ended is dead") {
  Pair pair;
  pair.end_peer();
  CHECK(pair.await_loss() == Liveness::dead);
}

TEST_CASE("a peer whose connection breaks is only silent") {
  Pair pair;
  pair.break_connection();
  CHECK(pair.await_loss() == Liveness::silent);
}

TEST_CASE("a peer that ends during a long pause may have gone on alone") {
  Pair pair;
  pair.pause();
  pair.end_peer();
  CHECK(pair.await_loss() == Liveness::silent);
}

TEST_CASE("a lease that has run out holds a writer until the membership is known") {
  MembershipLease lease;
  lease.require();
  lease.extend_to(Clock::now() - std::chrono::seconds{1});
  const std::jthread service{[&] {
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
    lease.finalize();
  }};
  test::check_mentions(test::error_of([&] { lease.require(); }), {"gone on without this rank"});
}

}  // namespace
