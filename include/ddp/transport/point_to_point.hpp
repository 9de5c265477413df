#pragma once

#include <map>

#include "ddp/count.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Matches one communicator's sends with its receives. Each direction between two ranks has a
/// connection, on which a call goes ahead of its data. The data may follow there or go another way.
class PointToPoint {
 public:
  using Carry = FunctionRef<void(const Link& peer)>;

  /// Collective.
  explicit PointToPoint(World& world)
      : supervisor_{&supervisor_of(world)},
        connections_{&connection_pool_of(world)},
        line_{connections_->next_line()} {}

  void send(Call call, Count to, Carry carry) {
    call.root = checked_peer(call, to);
    run(call, [&] {
      Link& link = outgoing_[call.root];
      if (!link.socket.is_open()) link = connections_->call(call.root, line_);
      send_all(*supervisor_, link, bytes_of(call));
      carry(link);
    });
  }

  /// Fails the job, before any data moves, if the send has another type or size.
  void receive(Call call, Count from, Carry carry) {
    call.root = checked_peer(call, from);
    run(call, [&] {
      Link& link = incoming_[call.root];
      if (!link.socket.is_open()) link = connections_->answer(call.root, line_);
      Call sent;
      receive_all(*supervisor_, link, writable_bytes_of(sent));
      if (sent.type != call.type || sent.count != call.count)
        supervisor_->fail_on_mismatch(call, link.peer, sent);
      carry(link);
    });
  }

 private:
  [[nodiscard]] int checked_peer(const Call& call, Count peer) const {
    if (peer < 0 || peer >= supervisor_->size() || peer == supervisor_->rank()) {
      throw_error(call, " on rank ", supervisor_->rank(), " needs another rank from 0 to ",
                  supervisor_->size() - 1, ", not ", peer);
    }
    return static_cast<int>(peer);
  }

  void run(const Call& call, FunctionRef<void()> body) {
    const ScopedTimer spell{Activity::waiting};
    supervisor_->guard([&] { supervisor_->between_two(call, body); });
  }

  Supervisor* supervisor_;
  ConnectionPool* connections_;
  ConnectionPool::Line line_;
  std::map<int, Link> outgoing_;  // By peer.
  std::map<int, Link> incoming_;
};

}  // namespace ddp::detail
