#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "ddp/world/cluster/rendezvous.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/peer_listener.hpp"
#include "ddp/world/rank_tree.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

struct World::State {
  State(detail::Membership& member, const LaunchOptions& options, const World* outer)
      : supervisor{std::make_shared<detail::Supervisor>(
            member, options, outer != nullptr ? outer->state_->supervisor : nullptr)},
        control_plane{*supervisor, std::move(member.data_links)},
        endpoint{member.endpoint},
        listener{outer != nullptr ? outer->state_->listener : nullptr} {}

  std::shared_ptr<detail::Supervisor> supervisor;  // The world's groups keep it alive.
  detail::ControlPlane control_plane;
  detail::Endpoint endpoint;
  std::shared_ptr<detail::PeerListener> listener;  // A world has one before it is split.
  std::unique_ptr<detail::ConnectionPool> connections;
};

namespace detail {

struct WorldAccess {
  static World make(Membership member, const LaunchOptions& options) {
    return {std::move(member), options, nullptr};
  }
  static World::State& state(const World& world) { return *world.state_; }
};

DDP_DECL World make_world(Membership member, const LaunchOptions& options) {
  return WorldAccess::make(std::move(member), options);
}

DDP_DECL Supervisor& supervisor_of(const World& world) {
  return *WorldAccess::state(world).supervisor;
}

DDP_DECL ControlPlane& control_plane_of(World& world) {
  return WorldAccess::state(world).control_plane;
}

DDP_DECL ConnectionPool& connection_pool_of(World& world) {
  auto& [supervisor, control_plane, endpoint, listener, pool] = WorldAccess::state(world);
  if (!listener) listener = std::make_shared<PeerListener>(*supervisor, endpoint);
  if (!pool) pool = std::make_unique<ConnectionPool>(*supervisor, control_plane, *listener);
  return *pool;
}

/// Collective. Returns the ranks that give this rank's color, ordered by key and then by rank.
inline Group find_group(World& world, std::int64_t color, std::int64_t key) {
  std::multimap<std::int64_t, int> by_key;
  const std::array own{color, key};
  int peer = 0;
  for (const auto part : control_plane_of(world).gather({.name = "split"}, bytes_of(own))) {
    if (read_as<std::int64_t>(part) == color) by_key.emplace(read_as<std::int64_t>(part, 1), peer);
    ++peer;
  }
  std::vector<int> ranks;
  ranks.reserve(by_key.size());
  for (const auto& member : by_key) ranks.push_back(member.second);
  return Group::of(std::move(ranks), world.rank());
}

/// Collective. Connects the ranks of each group into that group's tree.
inline Membership connect_group(World& world, const Group& group) {
  ConnectionPool& connections = connection_pool_of(world);
  Membership member{.rank = group.own,
                    .size = group.size(),
                    .restarts = world.restarts(),
                    .topology = supervisor_of(world).topology().restricted_to(group),
                    .generation = world.generation()};
  const std::vector<int> neighbours = RankTree::neighbours_of(group.own, group.size());
  allow_more_open_files(2 * neighbours.size());
  for (std::vector<Link>* links : {&member.heartbeat_links, &member.data_links}) {
    const ConnectionPool::Tag tag = connections.next_tag();
    for (const int index : neighbours) {
      const int peer = group.rank_at(index);
      Link link =
          index < group.own ? connections.connect(peer, tag) : connections.accept(peer, tag);
      links->push_back({index, std::move(link.socket)});
    }
  }
  return member;
}

}  // namespace detail

DDP_DECL World::World(detail::Membership member, const LaunchOptions& options, const World* outer)
    : rank_{member.rank},
      size_{member.size},
      restarts_{member.restarts},
      generation_{member.generation},
      state_{std::make_unique<State>(member, options, outer)} {}

DDP_DECL World::World(World&& other) noexcept = default;
DDP_DECL World::~World() = default;

DDP_DECL World World::from_environment(const LaunchOptions& options) {
  detail::validate(options);
  if (options.min_ranks > 0)
    detail::throw_error("'min_ranks' needs ddp::launch, which can call the rank's function again");
  std::optional<detail::Membership> member =
      detail::join_from_environment(1, detail::start_timeout_of(options));
  return {member ? std::move(*member) : std::move(detail::connect_locally(1).front()), options,
          nullptr};
}

DDP_DECL int World::local_rank() const { return state_->supervisor->local_rank(); }
DDP_DECL int World::local_size() const { return state_->supervisor->local_size(); }
DDP_DECL void World::barrier() { state_->control_plane.barrier({.name = "barrier"}); }
DDP_DECL void World::throw_if_failed() const { state_->supervisor->throw_if_failed(); }

DDP_DECL World World::split(Count color, Count key) {
  const detail::Group group = detail::find_group(*this, color, key);
  return state_->supervisor->guard([&] {
    return World{detail::connect_group(*this, group), state_->supervisor->options(), this};
  });
}

DDP_DECL void detail::sum_in_place(World& world, CallName name, std::span<double> numbers) {
  const auto add = [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
    for (std::size_t i = 0; i < total.size() / sizeof(double); ++i) {
      copy_bytes(bytes_of(read_as<double>(total, i) + read_as<double>(part, i)),
                 &total[i * sizeof(double)]);
    }
  };
  copy_bytes(control_plane_of(world).combine(call_on<double>(name, numbers.size_bytes()),
                                             std::as_bytes(numbers), add),
             numbers.data());
}

DDP_DECL World::ByteSpan World::reduce_bytes(const detail::Call& call, ByteSpan own,
                                             Accumulate accumulate) {
  return state_->control_plane.combine(
      call, own,
      [&](detail::Bytes& total, int /*rank*/, ByteSpan part) { accumulate(total, part); });
}

DDP_DECL World::ByteSpan World::broadcast_bytes(detail::Call call, ByteSpan own, Count root) {
  call.root = detail::checked_root(root, size_);
  const auto keep_roots = [&](detail::Bytes& result, int from, ByteSpan part) {
    if (from == call.root) result.assign(part.begin(), part.end());
  };
  return state_->control_plane.combine(call, rank_ == call.root ? own : ByteSpan{}, keep_roots);
}

DDP_DECL void World::gather_bytes(const detail::Call& call, ByteSpan own,
                                  detail::FunctionRef<void(ByteSpan part)> take) {
  for (const ByteSpan part : state_->control_plane.gather(call, own)) take(part);
}

}  // namespace ddp
