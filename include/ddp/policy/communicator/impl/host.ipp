#pragma once

#include <atomic>
#include <memory>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/transport/layered_transport.hpp"
#include "ddp/transport/ring_transport.hpp"
#include "ddp/transport/shared_transport.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"

namespace ddp {
namespace detail {

struct HostCollectives::State {
  /// A larger array enters a transport's own `send` only once the receiver has said that it is
  /// ready, because a wait inside the transport could not be told from a deadlock.
  static constexpr std::size_t max_eager_bytes = 2048;

  State(World& world, std::int32_t number, MakeTransport make)
      : supervisor{&supervisor_of(world)},
        object{number},
        transport{make(world)},
        point_to_point{world, transport->shares_memory()} {}

  /// Marks `call` as this communicator's, and keeps other threads out while the result lives. A
  /// trainer's calls get another number, so that a bucket is never summed with a program's array.
  [[nodiscard]] ExclusiveUse begin(Call& call) {
    call.object = UnloggedCalls::active() ? object + (1 << 30) : object;
    return {is_in_use, *supervisor, call};
  }

  Supervisor* supervisor;
  std::int32_t object;
  std::unique_ptr<Transport> transport;
  PointToPoint point_to_point;
  std::atomic<bool> is_in_use = false;
};

DDP_DECL HostCollectives::HostCollectives(World& world, CallName name, MakeTransport make)
    : rank_{world.rank()}, ranks_{world.size()} {
  Supervisor& supervisor = supervisor_of(world);
  const std::int32_t object = supervisor.next_object();
  control_plane_of(world).barrier({.name = name});
  supervisor.guard([&] { state_ = std::make_unique<State>(world, object, make); });
}

DDP_DECL HostCollectives::HostCollectives(HostCollectives&& other) noexcept = default;
DDP_DECL HostCollectives& HostCollectives::operator=(HostCollectives&& other) noexcept = default;
DDP_DECL HostCollectives::~HostCollectives() = default;

DDP_DECL const Transport& HostCollectives::transport() const { return *state_->transport; }

DDP_DECL Memory HostCollectives::allocate(Count bytes) {
  if (bytes < 0) throw_error("cannot allocate ", bytes, " bytes");
  const auto size = static_cast<std::size_t>(bytes);
  return ranks_ == 1 ? allocate_on_host(size) : state_->transport->allocate(size);
}

DDP_DECL void HostCollectives::run(Operation operation) {
  const ScopedTimer timer{Activity::waiting};
  const ExclusiveUse use = state_->begin(operation.call);
  state_->supervisor->enter(operation.call);
  if (ranks_ == 1) return;
  state_->supervisor->run_recorded(operation.call, nullptr,
                                   [&] { state_->transport->run(operation); });
}

DDP_DECL void HostCollectives::run_broadcast(Operation operation, Count root) {
  operation.root = operation.call.root = checked_root(root, ranks_);
  run(operation);
}

DDP_DECL void HostCollectives::run_receive(Operation operation, Count from) {
  Supervisor& supervisor = *state_->supervisor;
  const std::span<std::byte> bytes = operation.data;
  const ExclusiveUse use = state_->begin(operation.call);
  if (!state_->transport->has_point_to_point())
    return state_->point_to_point.receive(operation.call, from, bytes);
  state_->point_to_point.receive(operation.call, from, [&](const Link& link) {
    if (bytes.size() > State::max_eager_bytes) send_all(supervisor, link, bytes_of('!'));
    state_->transport->receive(bytes, link.peer);
  });
}

DDP_DECL void HostCollectives::run_send(Call call, std::span<const std::byte> bytes, Count to) {
  Supervisor& supervisor = *state_->supervisor;
  const ExclusiveUse use = state_->begin(call);
  if (!state_->transport->has_point_to_point()) return state_->point_to_point.send(call, to, bytes);
  state_->point_to_point.send(call, to, [&](const Link& link) {
    char ready = 0;
    if (bytes.size() > State::max_eager_bytes)
      receive_all(supervisor, link, writable_bytes_of(ready));
    state_->transport->send(bytes, link.peer);
  });
}

inline std::unique_ptr<Transport> make_host_transport(World& world) {
  if (supervisor_of(world).topology().ranks_by_machine().size() == 1)
    return std::make_unique<SharedTransport>(world);
  return std::make_unique<LayeredTransport>(world);
}

}  // namespace detail

DDP_DECL Host::Host(World& world) : HostCollectives{world, "Host", detail::make_host_transport} {}

DDP_DECL SharedMemory::SharedMemory(World& world)
    : HostCollectives{world, "SharedMemory", detail::make_transport<detail::SharedTransport>} {}

DDP_DECL TcpRing::TcpRing(World& world)
    : HostCollectives{world, "TcpRing", detail::make_transport<detail::RingTransport>} {}

DDP_DECL std::int64_t TcpRing::bytes_sent() const {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): the constructor made it.
  return static_cast<const detail::RingTransport&>(transport()).bytes_sent();
}

}  // namespace ddp
