#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Runs collectives around a ring of TCP connections, in which each rank sends to the next and
/// receives from the previous one. A reduce-scatter or an all-gather takes W - 1 hops of one shard.
class RingTransport final : public Transport {
 public:
  /// Returns the part of an operation's data that belongs to the ring's member at `index`.
  using Shards = FunctionRef<std::span<std::byte>(int index)>;

  /// Collective over the world. Only the ranks of `ring` may call `run`.
  RingTransport(World& world, Group ring)
      : supervisor_{&supervisor_of(world)}, ring_{std::move(ring)} {
    ConnectionPool& connections = connection_pool_of(world);
    const ConnectionPool::Tag tag = connections.next_tag();
    if (ring_.size() == 1 || ring_.own < 0) return;
    next_ = connections.connect(ring_.rank_at(neighbour(1)), tag);
    previous_ = connections.accept(ring_.rank_at(neighbour(-1)), tag);
    scratch_ = allocate_on_host(2 * piece_bytes);
  }

  explicit RingTransport(World& world)
      : RingTransport{world, Group::of_all(world.rank(), world.size())} {}

  void run(const Operation& operation) override {
    run(operation, [&](int index) { return operation.shard(index, ring_.size()); });
  }

  void run(const Operation& operation, Shards shards) {
    const int last_sum = ring_.size() - 1;
    if (operation.is_broadcast()) {
      compare_calls(operation.call);
      broadcast(operation);
    } else if (operation.reduces() && operation.kernels->widen != nullptr) {
      compare_calls(operation.call);
      reduce_scatter_widened(operation, shards);
      if (operation.gathers) run_hops(operation, shards, last_sum + 1, 2 * last_sum);
    } else {
      run_hops(operation, shards, operation.reduces() ? 1 : last_sum + 1,
               operation.gathers ? 2 * last_sum : last_sum);
    }
  }

  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// A piece is small enough to be still in the cache when it is added.
  static constexpr std::size_t piece_bytes = std::size_t{256} << 10U;
  /// A slice is small enough to be still in the cache when it comes round again as a sum.
  static constexpr std::size_t slice_bytes = 2 * piece_bytes;

  [[nodiscard]] int neighbour(int distance) const {
    return (ring_.own + distance + 2 * ring_.size()) % ring_.size();
  }

  Transfer start_sending(std::span<const std::byte> bytes) {
    bytes_sent_ += static_cast<std::int64_t>(bytes.size());
    return {*supervisor_, next_, bytes};
  }

  void send_and_receive(std::span<const std::byte> outgoing, std::span<std::byte> incoming) {
    Transfer transfer = start_sending(outgoing);
    transfer.receive(previous_, incoming);
    transfer.finish();
  }

  void expect_same_call(Transfer& transfer, const Call& call) {
    Call theirs;
    transfer.receive(previous_, writable_bytes_of(theirs));
    supervisor_->expect_same(call, previous_.peer, theirs);
  }

  void compare_calls(const Call& call) {
    Transfer transfer = start_sending(bytes_of(call));
    expect_same_call(transfer, call);
    transfer.finish();
  }

  [[nodiscard]] std::size_t longest_of(Shards shards) const {
    std::size_t longest = 0;
    for (int index = 0; index < ring_.size(); ++index)
      longest = std::max(longest, shards(index).size());
    return longest;
  }

  /// Shard s starts at rank s + 1. In hops 1 to W - 1 it gains each rank's part and reaches rank s,
  /// and in hops W to 2W - 2 it goes on to the others. The shards are cut into slices, and one
  /// slice of every shard makes all those hops before the next.
  ///
  /// The link is never idle: each piece is forwarded as soon as it has arrived, and the next slice
  /// starts while this one makes its last hop.
  void run_hops(const Operation& operation, Shards shards, int first_hop, int last_hop) {
    Transfer transfer = start_sending(bytes_of(operation.call));
    const auto pass = [&](std::span<const std::byte> bytes) {
      bytes_sent_ += std::ssize(bytes);
      transfer.queue(bytes);
    };
    const auto slice = [&](int hop, std::size_t start) {
      return window(shards(neighbour(-hop)), start, slice_bytes);
    };
    pass(slice(first_hop, 0));
    expect_same_call(transfer, operation.call);
    for (std::size_t start = 0, end = longest_of(shards); start < end; start += slice_bytes) {
      for (int hop = first_hop; hop <= last_hop; ++hop) {
        transfer.turn();
        if (hop == last_hop) pass(slice(first_hop, start + slice_bytes));
        const std::span<std::byte> arriving = slice(hop + 1, start);
        for (std::size_t done = 0; done < arriving.size(); done += piece_bytes) {
          const std::span<std::byte> piece = window(arriving, done, piece_bytes);
          hop < ring_.size() ? receive_and_add(transfer, operation, piece)
                             : transfer.receive(previous_, piece);
          if (hop < last_hop) pass(piece);
        }
      }
    }
    transfer.finish();
  }

  void receive_and_add(Transfer& transfer, const Operation& operation, std::span<std::byte> piece) {
    const std::span<std::byte> term = scratch_.as<std::byte>().first(piece.size());
    transfer.receive(previous_, term);
    const std::array<std::byte*, 2> terms{term.data(), piece.data()};
    operation.kernels->sum(
        {terms, std::span{terms}.last(1), piece.size() / operation.element_bytes});
  }

  /// Runs the first W - 1 hops for 16-bit numbers. After the first hop the partial sums travel as
  /// `float`s, so that each sum is rounded once. They need scratch space, so only one piece goes
  /// round at a time.
  void reduce_scatter_widened(const Operation& operation, Shards shards) {
    constexpr std::size_t narrow_bytes = piece_bytes / 2;
    const std::size_t longest = longest_of(shards);
    const SumKernels& kernels = *operation.kernels;
    std::span<std::byte> sums = scratch_.as<std::byte>().first(piece_bytes);
    std::span<std::byte> spare = scratch_.as<std::byte>().last(piece_bytes);
    for (std::size_t done = 0; done < longest; done += narrow_bytes) {
      const auto piece = [&](int distance) {
        return window(shards(neighbour(distance)), done, narrow_bytes);
      };
      const auto pair = [](void* to, const void* from, std::span<std::byte> narrow) {
        return Segments::of(to, from, std::ssize(narrow) / 2);
      };
      for (int hop = 1; hop < ring_.size(); ++hop) {
        const std::span<std::byte> own = piece(-hop - 1);
        if (hop == 1) {
          send_and_receive(piece(-1), spare.first(own.size()));
          kernels.widen(pair(sums.data(), spare.data(), own));
        } else {
          send_and_receive(sums.first(2 * piece(-hop).size()), spare.first(2 * own.size()));
          std::swap(sums, spare);
        }
        kernels.add_widened(pair(sums.data(), own.data(), own));
      }
      kernels.narrow(pair(piece(0).data(), sums.data(), piece(0)));
    }
  }

  /// Pieces follow each other round the ring, so that all links are busy at once.
  void broadcast(const Operation& operation) {
    for (std::size_t done = 0; done < operation.data.size(); done += piece_bytes) {
      const std::span<std::byte> piece = window(operation.data, done, piece_bytes);
      if (ring_.own != operation.root) receive_all(*supervisor_, previous_, piece);
      if (neighbour(1) != operation.root) start_sending(piece).finish();
    }
  }

  Supervisor* supervisor_;
  Group ring_;
  Link next_;
  Link previous_;
  Memory scratch_;
  std::int64_t bytes_sent_ = 0;
};

}  // namespace ddp::detail
