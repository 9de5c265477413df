#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ddp/device/cpu/sum.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/device/memory.hpp"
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
    const ConnectionPool::Line line = connections.next_line();
    if (tree.size() == 1 || tree.own < 0) return;
    if (tree.own > 0) parent_ = connections.call(tree.rank_at(parent_of(tree.own)), line);
    for (int index = 1; index < tree.size(); ++index) {
      if (parent_of(index) == tree.own)
        children_.push_back(connections.answer(tree.rank_at(index), line));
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
      operation.kernels->sum({terms_, std::span{terms_}.first(1), data.size() / operation.element_bytes});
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

}  // namespace ddp::detail
