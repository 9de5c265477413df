#pragma once

#include <cstdint>
#include <map>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/error.hpp"
#include "ddp/transport/shared_queue.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"

namespace ddp::detail {

template <class T>
const SumKernels& sum_kernels() {
  if constexpr (Narrow<T>) {
    static constexpr SumKernels kernels{sum_arrays<T>, move_sources<float, T>,
                                        move_sources<float, T, Store::add>, move_sources<T, float>};
    return kernels;
  } else {
    static constexpr SumKernels kernels{sum_arrays<T>};
    return kernels;
  }
}

#if defined(DDP_SEPARATE_COMPILATION)
template const SumKernels& sum_kernels<bfloat16>();
template const SumKernels& sum_kernels<float16>();
template const SumKernels& sum_kernels<float>();
template const SumKernels& sum_kernels<double>();
template const SumKernels& sum_kernels<std::uint32_t>();
template const SumKernels& sum_kernels<std::uint64_t>();
#endif

DDP_DECL ExclusiveUse::ExclusiveUse(std::atomic<bool>& is_in_use, Supervisor& supervisor,
                                    const Call& call)
    : is_in_use_{&is_in_use} {
  supervisor.stall_timer().note_caller();
  if (is_in_use.exchange(true, std::memory_order_acquire)) {
    supervisor.fail(concat(supervisor.name(), " called ", call,
                           " while another thread was using that communicator; give each thread "
                           "and each closure a communicator of its own"));
  }
}

struct PointToPoint::State {
  State(World& world, bool may_share)
      : supervisor{&supervisor_of(world)},
        connections{&connection_pool_of(world)},
        shares_memory{may_share} {}

  [[nodiscard]] bool has_queue_with(Count peer) const {
    const Topology& topology = supervisor->topology();
    return shares_memory && peer >= 0 && peer < supervisor->size() &&
           topology.machine_of(static_cast<int>(peer)) == topology.machine_of(supervisor->rank());
  }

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

  /// Returns this rank's end of the queue with `peer`, if that end
  /// can move `bytes` at once. Such a call needs no `run`, whose log serves only to explain waits,
  /// and would slow a short message down.
  template <class End>
  End* find_ready(std::map<std::int64_t, End>& ends, Count peer, std::size_t bytes) const {
    const auto found = ends.find(static_cast<std::int64_t>(peer));
    if (found == ends.end()) return nullptr;
    supervisor->throw_if_failed();
    const ScopedTimer timer{Activity::waiting};
    return found->second.is_ready_for(bytes) ? &found->second : nullptr;
  }

  Supervisor* supervisor;
  ConnectionPool* connections;
  bool shares_memory;
  ConnectionPool::Tag tag = connections->next_tag();
  // The maps are keyed by the peer's rank, and get an entry with the first message.
  std::map<int, Link> outgoing;
  std::map<int, Link> incoming;
  std::map<std::int64_t, QueueSender> senders;
  std::map<std::int64_t, QueueReceiver> receivers;
};

DDP_DECL PointToPoint::PointToPoint(World& world, bool shares_memory)
    : state_{std::make_unique<State>(world, shares_memory)} {}
DDP_DECL PointToPoint::~PointToPoint() = default;

DDP_DECL void PointToPoint::send(Call call, Count to, std::span<const std::byte> bytes) {
  State& state = *state_;
  if (QueueSender* sender = state.find_ready(state.senders, to, bytes.size()); sender != nullptr) {
    call.root = static_cast<int>(to);
    return sender->send(call, bytes);
  }
  if (!state.has_queue_with(to))
    return send(call, to, [&](const Link& link) { send_all(*state.supervisor, link, bytes); });
  state.run(call, to, [&] {
    const int peer = call.root;
    if (!state.senders.contains(peer))
      state.senders.try_emplace(peer, *state.supervisor,
                                state.connections->connect(peer, state.tag));
    state.senders.at(peer).send(call, bytes);
  });
}

DDP_DECL void PointToPoint::receive(Call call, Count from, std::span<std::byte> bytes) {
  State& state = *state_;
  if (QueueReceiver* receiver = state.find_ready(state.receivers, from, bytes.size());
      receiver != nullptr) {
    call.root = static_cast<int>(from);
    return receiver->receive(call, bytes);
  }
  if (!state.has_queue_with(from))
    return receive(call, from,
                   [&](const Link& link) { receive_all(*state.supervisor, link, bytes); });
  state.run(call, from, [&] {
    const int peer = call.root;
    if (!state.receivers.contains(peer))
      state.receivers.try_emplace(peer, *state.supervisor,
                                  state.connections->accept(peer, state.tag));
    state.receivers.at(peer).receive(call, bytes);
  });
}

DDP_DECL void PointToPoint::send(Call call, Count to, MoveData move_data) {
  state_->run(call, to, [&] {
    Link& link = state_->outgoing[call.root];
    if (!link.socket.is_open()) link = state_->connections->connect(call.root, state_->tag);
    send_all(*state_->supervisor, link, bytes_of(call));
    move_data(link);
  });
}

DDP_DECL void PointToPoint::receive(Call call, Count from, MoveData move_data) {
  state_->run(call, from, [&] {
    Link& link = state_->incoming[call.root];
    if (!link.socket.is_open()) link = state_->connections->accept(call.root, state_->tag);
    Call sent;
    receive_all(*state_->supervisor, link, writable_bytes_of(sent));
    expect_matching_send(*state_->supervisor, call, sent);
    move_data(link);
  });
}

}  // namespace ddp::detail
