#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/transport/ring_transport.hpp"
#include "ddp/transport/shared_transport.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Sums small arrays up a wide tree of TCP connections, and sends the result down. That takes two
/// hops for each level, where a ring takes two for each member.
class TreeTransport {
 public:
  /// Up to this size, a hop's latency outweighs the time in which a parent serves its children.
  static constexpr std::size_t max_bytes = std::size_t{8} << 10U;

  /// Collective over the world. Only the ranks of `tree` may call `all_reduce`.
  TreeTransport(World& world, const Group& tree) : supervisor_{&supervisor_of(world)} {
    ConnectionPool& connections = connection_pool_of(world);
    const ConnectionPool::Tag tag = connections.next_tag();
    if (tree.size() == 1 || tree.own < 0) return;
    if (tree.own > 0) parent_ = connections.connect(tree.rank_at(parent_of(tree.own)), tag);
    for (int index = 1; index < tree.size(); ++index) {
      if (parent_of(index) == tree.own)
        children_.push_back(connections.accept(tree.rank_at(index), tag));
    }
    parts_ = allocate_on_host(children_.size() * max_bytes);
    terms_.resize(children_.size() + 1);
    message_.resize(sizeof(Call) + max_bytes);
  }

  /// Requires that the data has at most `max_bytes`.
  void all_reduce(const Operation& operation) {
    const std::span<std::byte> data = operation.data;
    terms_.front() = data.data();
    for (std::size_t i = 0; i < children_.size(); ++i) {
      terms_[i + 1] = &parts_.as<std::byte>()[i * max_bytes];
      receive(children_[i], operation.call, {terms_[i + 1], data.size()});
    }
    if (!children_.empty())
      operation.kernels->sum(
          {terms_, std::span{terms_}.first(1), data.size() / operation.element_bytes});
    if (parent_.socket.is_open()) {
      send(parent_, operation);
      receive(parent_, operation.call, data);
    }
    for (const Link& child : children_) send(child, operation);
  }

 private:
  static constexpr int fan_out = 8;

  static int parent_of(int index) { return (index - 1) / fan_out; }

  /// Writes the call and the data together, so that they share a packet if they fit.
  void send(const Link& to, const Operation& operation) {
    copy_bytes(bytes_of(operation.call), message_.data());
    copy_bytes(operation.data, &message_[sizeof(Call)]);
    send_all(*supervisor_, to, std::span{message_}.first(sizeof(Call) + operation.data.size()));
  }

  void receive(const Link& from, const Call& call, std::span<std::byte> data) {
    Call theirs;
    receive_all(*supervisor_, from, writable_bytes_of(theirs));
    supervisor_->expect_same(call, from.peer, theirs);
    receive_all(*supervisor_, from, data);
  }

  Supervisor* supervisor_;
  Link parent_;
  std::vector<Link> children_;
  Memory parts_;
  std::vector<std::byte*> terms_;
  std::vector<std::byte> message_;
};

/// The transport of a job on several machines. It uses shared memory within each machine, and TCP
/// between the machines' first ranks, which are their leaders. So the network's traffic does not
/// depend on how many ranks each machine has.
class LayeredTransport final : public Transport {
 public:
  explicit LayeredTransport(World& world)
      : ranks_{world.size()},
        topology_{&supervisor_of(world).topology()},
        machines_{topology_->ranks_by_machine()},
        machine_{topology_->machine_around(world.rank())},
        local_{world, machine_},
        ring_{world, leaders(world.rank())},
        tree_{world, leaders(world.rank())} {}

  [[nodiscard]] bool shares_memory() const override { return true; }

  Memory allocate(std::size_t bytes) override { return local_.allocate(bytes); }

  void run(const Operation& operation) override {
    if (operation.is_broadcast()) return broadcast(operation);
    if (!operation.reduces()) return all_gather(operation);
    Operation local_sum = operation;
    local_sum.gathers = true;
    local_sum.on_progress = nullptr;  // The other machines have yet to add to these sums.
    local_.run(local_sum);
    if (operation.data.size() <= TreeTransport::max_bytes) {
      if (is_leader()) tree_.all_reduce(operation);
    } else if (operation.gathers) {
      if (is_leader()) ring_.run(operation);
    } else {
      return scatter_sums(operation);
    }
    local_.run(operation.broadcast_of(operation.data, 0));
  }

 private:
  [[nodiscard]] bool is_leader() const { return machine_.own == 0; }

  [[nodiscard]] Group leaders(int rank) const {
    std::vector<int> first_ranks;
    first_ranks.reserve(machines_.size());
    for (const std::vector<int>& machine : machines_) first_ranks.push_back(machine.front());
    return Group::of(std::move(first_ranks), rank);
  }

  [[nodiscard]] std::span<std::byte> local_shard(const Operation& operation, int index) const {
    return operation.shard(machine_.rank_at(index), ranks_);
  }

  void broadcast(const Operation& operation) {
    const int source = topology_->machine_of(operation.root);
    const bool starts_here = source == topology_->machine_of(machine_.rank_at(0));
    if (starts_here)
      local_.run(operation.broadcast_of(operation.data,
                                        topology_->count_beside(operation.root, operation.root)));
    if (is_leader()) ring_.run(operation.broadcast_of(operation.data, source));
    if (!starts_here) local_.run(operation.broadcast_of(operation.data, 0));
  }

  void scatter_sums(const Operation& operation) {
    if (is_leader()) run_ring_on_shards(operation);
    for (int index = 1; index < machine_.size(); ++index)
      local_.run(operation.broadcast_of(local_shard(operation, index), 0));
  }

  void all_gather(const Operation& operation) {
    for (int index = 1; index < machine_.size(); ++index)
      local_.run(operation.broadcast_of(local_shard(operation, index), index));
    if (is_leader()) run_ring_on_shards(operation);
    local_.run(operation.broadcast_of(operation.data, 0));
  }

  /// A machine's ranks need not be consecutive. So the ring runs once for the shards of all
  /// machines' first ranks, once for those of their second ranks, and so on.
  void run_ring_on_shards(const Operation& operation) {
    std::size_t most = 0;
    for (const std::vector<int>& machine : machines_) most = std::max(most, machine.size());
    for (std::size_t turn = 0; turn < most; ++turn) {
      ring_.run(operation, [&](int index) {
        const std::vector<int>& machine = machines_[static_cast<std::size_t>(index)];
        return turn < machine.size() ? operation.shard(machine[turn], ranks_)
                                     : operation.data.first(0);
      });
    }
  }

  int ranks_;
  const Topology* topology_;
  std::vector<std::vector<int>> machines_;
  Group machine_;
  SharedTransport local_;
  RingTransport ring_;
  TreeTransport tree_;
};

}  // namespace ddp::detail
