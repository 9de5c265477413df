// The membership protocol, on a simulated network that delays every message by chance.
#include "ddp/world/elastic/membership_protocol.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

namespace {

using ddp::detail::Liveness;
using ddp::detail::Member;
using ddp::detail::MembershipProtocol;
using ddp::detail::MembershipReport;

using Nodes = std::set<std::size_t>;

/// Nodes are numbered in the order in which they start.
class Network {
 public:
  /// The initial members start with an agreed view.
  Network(std::size_t initial, unsigned seed) : random_{seed} {
    for (std::uint32_t rank = 0; rank < initial; ++rank)
      members_.push_back({.id = {0, rank, rank}});
    for (const Member& member : members_)
      nodes_.push_back({MembershipProtocol{member.id, members_}});
    for (std::size_t node = 0; node < initial; ++node) advance(node);
    settle();
  }

  void join_through(std::size_t contact) {
    const auto joined_at = static_cast<std::uint32_t>(nodes_[contact].protocol.version() + 1);
    members_.push_back({.id = {joined_at, 0, members_.size()}});
    nodes_.push_back(
        {MembershipProtocol{members_.back().id, std::vector{members_[contact], members_.back()}}});
    advance(nodes_.size() - 1);
  }

  /// The node may die between any two of the messages that it has just sent.
  void kill(std::size_t node) {
    if (!std::exchange(nodes_[node].is_alive, false) || node != last_sender_) return;
    const bool has_agreed = nodes_[node].outcome == MembershipProtocol::Outcome::agreed;
    for (std::size_t lost = has_agreed ? 0 : below(last_sent_.size() + 1); lost > 0; --lost) {
      wires_[{node, last_sent_.back()}].pop_back();
      last_sent_.pop_back();
    }
  }

  /// Nothing passes between these and the rest, not even the news of a death.
  void cut_off(Nodes part) { cut_off_ = std::move(part); }

  /// Lets `node` time out on `peer`, whether the peer is alive or not.
  void suspect(std::size_t node, std::size_t peer) {
    if (node == peer || !nodes_[node].is_alive) return;
    nodes_[node].protocol.lose(members_[peer].id, Liveness::silent);
    advance(node);
  }

  /// Delivers one message or the end of one link, or else lets one timeout pass. Returns false if
  /// nothing is left to happen.
  bool step() {
    std::vector<std::pair<std::size_t, std::size_t>> ready;
    std::vector<std::pair<std::size_t, std::size_t>> silent;
    for (std::size_t from = 0; from < size(); ++from) {
      for (std::size_t to = 0; to < size(); ++to) {
        if (from == to || !nodes_[to].is_alive) continue;
        const bool is_awaited = nodes_[to].protocol.is_present(members_[from].id);
        if (!is_linked(from, to)) {
          if (is_awaited) silent.emplace_back(from, to);
        } else if (!wires_[{from, to}].empty() || (is_awaited && !nodes_[from].is_alive)) {
          ready.emplace_back(from, to);
        }
      }
    }
    if (ready.empty() && silent.empty()) return false;
    const auto [from, to] =
        ready.empty() ? silent[below(silent.size())] : ready[below(ready.size())];
    ready.empty() ? suspect(to, from) : deliver(from, to);
    return true;
  }

  void settle() {
    while (step()) {
    }
  }

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }
  std::size_t below(std::size_t limit) { return random_() % limit; }

  /// Returns the live nodes. Checks that they agree on just that, and that of any two lists that
  /// were ever agreed, one follows from the other.
  [[nodiscard]] Nodes survivors() const {
    Nodes alive;
    for (std::size_t node = 0; node < size(); ++node) {
      if (nodes_[node].is_alive) alive.insert(node);
    }
    bool are_agreed = true;
    for (const std::size_t node : alive) {
      are_agreed = are_agreed && nodes_[node].outcome == MembershipProtocol::Outcome::agreed &&
                   list_of(nodes_[node].protocol).present == alive;
    }
    REQUIRE(are_agreed);
    REQUIRE(std::ranges::adjacent_find(agreed_, [](const auto& earlier, const auto& later) {
              return !later.second.follows(earlier.second);
            }) == agreed_.end());
    return alive;
  }

 private:
  struct Node {
    MembershipProtocol protocol;
    MembershipProtocol::Outcome outcome = MembershipProtocol::Outcome::pending;
    bool is_alive = true;
    Nodes connected{};
  };

  struct List {
    Nodes present;
    Nodes lost;

    [[nodiscard]] bool follows(const List& earlier) const {
      const auto is_known = [&](std::size_t node) {
        return present.contains(node) || lost.contains(node);
      };
      return std::ranges::includes(lost, earlier.lost) &&
             std::ranges::all_of(earlier.present, is_known);
    }
  };

  [[nodiscard]] List list_of(const MembershipProtocol& protocol) const {
    List list;
    for (std::size_t node = 0; node < size(); ++node) {
      if (protocol.is_present(members_[node].id)) list.present.insert(node);
      if (protocol.is_lost(members_[node].id)) list.lost.insert(node);
    }
    return list;
  }

  /// The younger of two members must have connected.
  [[nodiscard]] bool is_linked(std::size_t a, std::size_t b) const {
    if (members_[a].id < members_[b].id) std::swap(a, b);
    return nodes_[a].connected.contains(b) && cut_off_.contains(a) == cut_off_.contains(b);
  }

  void deliver(std::size_t from, std::size_t to) {
    if (std::deque<MembershipReport>& wire = wires_[{from, to}]; wire.empty()) {
      nodes_[to].protocol.lose(members_[from].id, Liveness::dead);
    } else {
      nodes_[to].protocol.receive(wire.front());
      wire.pop_front();
    }
    advance(to);
  }

  void advance(std::size_t number) {
    Node& node = nodes_[number];
    last_sender_ = number;
    last_sent_.clear();
    node.outcome = node.protocol.advance([&](const Member& peer, const MembershipReport& report) {
      node.connected.insert(peer.id.nonce);
      last_sent_.push_back(peer.id.nonce);
      wires_[{number, peer.id.nonce}].push_back(report);
    });
    if (node.outcome == MembershipProtocol::Outcome::evicted) node.is_alive = false;
    if (node.outcome == MembershipProtocol::Outcome::agreed)
      agreed_.emplace(node.protocol.version(), list_of(node.protocol));
  }

  std::mt19937 random_;
  std::vector<Member> members_;
  std::deque<Node> nodes_;
  std::map<std::pair<std::size_t, std::size_t>, std::deque<MembershipReport>> wires_;
  Nodes cut_off_;
  std::size_t last_sender_ = 0;
  std::vector<std::size_t> last_sent_;
  std::multimap<std::uint64_t, List> agreed_;  // By version.
};

TEST_CASE("the survivors agree, whoever dies at whichever message of a regrouping") {
  for (unsigned seed = 0; seed < 4; ++seed) {
    for (std::size_t victim = 0; victim < 5; ++victim) {
      for (int messages = 0, delivered = 0; delivered >= messages - 1; ++messages) {
        Network network{4, seed};
        network.kill(seed);
        network.join_through((seed + 1) % 4);
        for (delivered = 0; delivered < messages && network.step();) ++delivered;
        network.kill(victim);
        network.settle();

        Nodes expected{0, 1, 2, 3, 4};
        expected.erase(seed);
        expected.erase(victim);
        const Nodes survivors = network.survivors();
        if (victim == (seed + 1) % 4 && !survivors.contains(4)) expected.erase(4);
        REQUIRE(survivors == expected);
      }
    }
  }
}

TEST_CASE("the last rank goes on when all the others have died") {
  Network network{5, 1};
  for (const std::size_t node : Nodes{0, 1, 2, 4}) network.kill(node);
  network.settle();
  CHECK(network.survivors() == Nodes{3});
}

TEST_CASE("of two parts, the larger goes on, or else the one with the oldest") {
  const auto survivors = [](std::size_t ranks, const Nodes& part, unsigned seed) {
    Network network{ranks, seed};
    network.cut_off(part);
    network.settle();
    return network.survivors();
  };
  for (unsigned seed = 0; seed < 20; ++seed) {
    CHECK(survivors(5, {0, 1}, seed) == Nodes{2, 3, 4});
    CHECK(survivors(4, {1, 2}, seed) == Nodes{0, 3});
    CHECK(survivors(2, {0}, seed) == Nodes{0});
  }
}

TEST_CASE("no two groups go on apart, whatever happens at whichever message") {
  int with_survivors = 0;
  constexpr int runs = 1000;
  for (unsigned seed = 0; seed < runs; ++seed) {
    CAPTURE(seed);
    Network network{2 + seed % 4, seed};
    const auto anyone = [&] { return network.below(network.size()); };
    for (int fault = 0; fault < 5; ++fault) {
      const std::size_t kind = network.below(6);
      const std::size_t node = anyone();
      if (kind == 0) network.kill(node);
      if (kind == 1) network.suspect(node, anyone());
      if (kind == 2) network.cut_off({node, anyone(), anyone()});
      if (kind == 3) network.cut_off({});
      if (kind > 3) network.join_through(node);
      for (std::size_t steps = network.below(30); steps > 0; --steps) network.step();
    }
    network.settle();
    with_survivors += network.survivors().empty() ? 0 : 1;
  }
  CHECK(with_survivors > runs / 2);
}

}  // namespace
