// How the members of an elastic job tell a death from a broken connection.
#include "ddp/world/elastic/mesh.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include <doctest/doctest.h>

#include "ddp/world/elastic/enlistment.hpp"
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
    while (letters_ < 2) turn();
  }

  void end_peer() { peer_.reset(); }
  void pause() { own_.doubt_all(); }

  /// As a router would, to the connection that the peer has accepted.
  void break_connection() const {
    for (int file = 0; file < 1024; ++file) {
      const int copy = ::dup(file);
      if (copy < 0) continue;
      const FileDescriptor socket{copy, "copy a socket"};
      if (SocketAddress::of(socket, ::getpeername) == theirs_.self.address)
        ::shutdown(file, SHUT_RDWR);
    }
  }

  Fate await_fate() {
    while (fate_ == Fate::present) turn();
    return fate_;
  }

 private:
  void turn() {
    const auto count = [&](const Letter& /*letter*/) { ++letters_; };
    own_.exchange({}, count);
    if (peer_) peer_->exchange({}, count);
    own_.find_lost(Seconds::max(), [&](MemberId /*peer*/, Fate fate) { fate_ = fate; });
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }

  Enlistment theirs_ = Enlistment::of({});
  Enlistment ours_ = Enlistment::of({.id = {.first_rank = 1}});
  Mesh own_{ours_.self.id, std::move(ours_.mesh_listener), {}};
  std::optional<Mesh> peer_{std::in_place, theirs_.self.id, std::move(theirs_.mesh_listener),
                            Digest{}};
  int letters_ = 0;
  Fate fate_ = Fate::present;
};

TEST_CASE("a peer that has ended is dead") {
  Pair pair;
  pair.end_peer();
  CHECK(pair.await_fate() == Fate::dead);
}

TEST_CASE("a peer whose connection breaks is only silent") {
  Pair pair;
  pair.break_connection();
  CHECK(pair.await_fate() == Fate::silent);
}

TEST_CASE("a peer that ends during a long pause may have gone on alone") {
  Pair pair;
  pair.pause();
  pair.end_peer();
  CHECK(pair.await_fate() == Fate::silent);
}

TEST_CASE("a lease that has run out holds a writer until the job has its say") {
  MembershipLease lease;
  lease.require();
  lease.extend_to(Clock::now() - std::chrono::seconds{1});
  const std::jthread crew{[&] {
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
    lease.settle();
  }};
  test::check_mentions(test::error_of([&] { lease.require(); }), {"gone on without this rank"});
}

}  // namespace
