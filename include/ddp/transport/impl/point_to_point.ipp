#pragma once

#include <map>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/error.hpp"
#include "ddp/transport/point_to_point.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"

namespace ddp::detail {

struct PointToPoint::State {
  explicit State(World& world)
      : supervisor{&supervisor_of(world)}, connections{&connection_pool_of(world)} {}

  /// Checks `peer`, writes it into `call`, and runs `body` as that call.
  void run(Call& call, Count peer, FunctionRef<void()> body) const {
    if (peer < 0 || peer >= supervisor->size() || peer == supervisor->rank()) {
      throw_error(call, " on rank ", supervisor->rank(), " needs another rank from 0 to ",
                  supervisor->size() - 1, ", not ", peer);
    }
    call.root = static_cast<int>(peer);
    const ScopedTimer timer{Activity::waiting};
    supervisor->guard([&] { supervisor->between_two(call, body); });
  }

  Supervisor* supervisor;
  ConnectionPool* connections;
  ConnectionPool::Line line = connections->next_line();
  std::map<int, Link> outgoing;  // Both maps are keyed by the peer's rank.
  std::map<int, Link> incoming;
};

DDP_DECL PointToPoint::PointToPoint(World& world) : state_{std::make_unique<State>(world)} {}
DDP_DECL PointToPoint::~PointToPoint() = default;

DDP_DECL void PointToPoint::send(Call call, Count to, MoveData move_data) {
  state_->run(call, to, [&] {
    Link& link = state_->outgoing[call.root];
    if (!link.socket.is_open()) link = state_->connections->call(call.root, state_->line);
    send_all(*state_->supervisor, link, bytes_of(call));
    move_data(link);
  });
}

DDP_DECL void PointToPoint::receive(Call call, Count from, MoveData move_data) {
  state_->run(call, from, [&] {
    Link& link = state_->incoming[call.root];
    if (!link.socket.is_open()) link = state_->connections->answer(call.root, state_->line);
    Call sent;
    receive_all(*state_->supervisor, link, writable_bytes_of(sent));
    if (sent.type != call.type || sent.count != call.count)
      state_->supervisor->fail_on_mismatch(call, link.peer, sent);
    move_data(link);
  });
}

}  // namespace ddp::detail
