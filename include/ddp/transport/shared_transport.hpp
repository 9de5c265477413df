#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cpu/refill.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/transport/shared_block.hpp"
#include "ddp/transport/shared_buffer.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Double-buffered shared memory, through which the ranks of one machine exchange data in rounds.
/// In a round, each rank fills its `outgoing` buffer and calls `exchange`. It may then read every
/// rank's `incoming` buffer until it calls `exchange` again.
///
/// No rank can write a buffer again before all have entered the round in between, so one barrier in
/// each round is enough.
class StagingBuffers {
 public:
  /// This is small enough that a round's data is still in the cache when the peers read it.
  static constexpr std::size_t payload_bytes = std::size_t{512} << 10U;

  using Buffer = SharedBuffer<payload_bytes>;

  /// Collective over the world. This class numbers the ranks by their indices in `machine`.
  StagingBuffers(World& world, const Group& machine)
      : supervisor_{&supervisor_of(world)},
        own_{machine.own},
        ranks_{machine.size()},
        block_{share_memory(world, machine, 2 * sizeof(Buffer))} {}

  [[nodiscard]] Buffer& outgoing() const { return buffer(own_, round_ + 1); }
  [[nodiscard]] Buffer& incoming(int rank) const { return buffer(rank, round_); }

  /// Waits for all ranks, and publishes everything that this rank has written so far. A payload of
  /// a few cache lines is fetched during the wait, if its size is given as `bytes`.
  void exchange(std::size_t bytes = 0) {
    Buffer& own = outgoing();
    own.publish(++round_);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != own_) incoming(rank).await(round_, bytes, *supervisor_, [] {});
    }
  }

 private:
  [[nodiscard]] Buffer& buffer(int rank, std::uint32_t round) const {
    return reinterpret_cast<Buffer*>(block_.part(rank))[round % 2];
  }

  Supervisor* supervisor_;
  int own_;
  int ranks_;
  SharedBlock block_;
  std::uint32_t round_ = 0;
};

/// Runs collectives through memory that the ranks of one machine share, and adds in rank order.
///
/// An operation takes one of three routes. A small one is sent whole in the first round. A large
/// one whose data lies in memory from `allocate` is done in place. Any other goes through the
/// staging buffers, piece by piece.
class SharedTransport final : public Transport {
 public:
  /// Collective over the world. This class numbers the ranks by their indices in `machine`.
  SharedTransport(World& world, Group machine)
      : world_{&world},
        supervisor_{&supervisor_of(world)},
        machine_{std::move(machine)},
        rank_{machine_.own},
        ranks_{machine_.size()},
        staging_{world, machine_},
        copies_(static_cast<std::size_t>(ranks_)) {}

  explicit SharedTransport(World& world) : SharedTransport{world, whole_world(world)} {}

  [[nodiscard]] bool shares_memory() const override { return true; }

  Memory allocate(std::size_t bytes) override {
    const SharedBlock block = share_memory(*world_, machine_, bytes);
    std::erase_if(allocations_, [](const Allocation& old) { return old.owner.expired(); });
    allocations_.push_back({next_id_++, block.start, block.part(rank_), block.stride});
    return block.take_part(rank_, bytes);
  }

  void run(const Operation& operation) override {
    if (ranks_ == 1) return;
    if (operation.data.size() * copies_.size() <= small_bytes) return run_small(operation);

    const Allocation* block = allocation_holding(operation.data);
    Location location =
        block != nullptr ? Location{block->id, block->offset_of(operation.data)} : Location{};
    exchange_first(operation.call, writable_bytes_of(location));
    const auto has_same_location = [&](const std::byte* message) {
      return read_as<Location>({message, sizeof location}) == location;
    };
    if (block != nullptr && std::all_of(copies_.begin(), copies_.end(), has_same_location)) {
      run_in_place(operation, static_cast<std::ptrdiff_t>(block->stride));
    } else if (operation.is_broadcast()) {
      broadcast_in_pieces(operation);
    } else {
      operation.reduces() ? reduce_in_pieces(operation) : gather_in_pieces(operation);
    }
  }

 private:
  /// Up to this many bytes over all ranks, reading everything is faster than a second round.
  static constexpr std::size_t small_bytes = std::size_t{16} << 10U;

  /// So much of all ranks' arrays is still in a core's own cache when its sum is reported.
  static constexpr std::size_t reported_bytes = std::size_t{128} << 10U;

  /// Says where an array lies among the allocations.
  struct Location {
    static constexpr std::uint64_t nowhere = ~std::uint64_t{0};

    std::uint64_t block = nowhere;
    std::uint64_t offset = 0;

    friend bool operator==(const Location&, const Location&) = default;
  };

  struct Allocation {
    std::uint64_t id;
    std::weak_ptr<std::byte> owner;
    std::byte* part;
    std::size_t stride;

    [[nodiscard]] std::size_t offset_of(std::span<const std::byte> data) const {
      return reinterpret_cast<std::uintptr_t>(data.data()) - reinterpret_cast<std::uintptr_t>(part);
    }
  };

  static Group whole_world(World& world) {
    if (const Topology& topology = supervisor_of(world).topology(); topology.hosts.size() > 1) {
      throw CommonError{concat("ddp::SharedMemory needs all ranks on one machine, but the job has ",
                               topology.hosts.size(), "; use ddp::Host")};
    }
    return Group::of_all(world.rank(), world.size());
  }

  [[nodiscard]] const Allocation* allocation_holding(std::span<const std::byte> data) const {
    for (const Allocation& block : allocations_) {
      const std::size_t offset = block.offset_of(data);
      if (offset < block.stride && data.size() <= block.stride - offset && !block.owner.expired()) {
        return &block;
      }
    }
    return nullptr;
  }

  std::byte*& copy_of(int rank) { return copies_[static_cast<std::size_t>(rank)]; }

  void point_copies_at(const auto& where) {
    for (int rank = 0; rank < ranks_; ++rank) copy_of(rank) = where(rank);
  }

  /// Runs the first round, in which the ranks compare their calls. Afterwards `copies_` point at
  /// their messages. This rank's is the original, because a peer that reads the copy may take its
  /// cache lines away.
  void exchange_first(const Call& call, std::span<std::byte> message) {
    staging_.outgoing().write(call, message);
    staging_.exchange(message.size());
    point_copies_at([&](int rank) {
      if (rank == rank_) return message.data();
      StagingBuffers::Buffer& peer = staging_.incoming(rank);
      supervisor_->expect_same(call, machine_.rank_at(rank), peer.call);
      return peer.storage_for(message.size());
    });
  }

  /// Sums `bytes` bytes of all `copies_` into each of `destinations`.
  void sum_copies(const Operation& operation, std::size_t bytes,
                  std::span<std::byte* const> destinations) {
    operation.kernels->sum({copies_, destinations, bytes / operation.element_bytes});
  }

  /// Runs a broadcast or an all-gather. Requires that `copies_` point at each rank's whole array.
  void read_copies(const Operation& operation) {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == rank_ || (operation.is_broadcast() && rank != operation.root)) continue;
      const auto part = operation.is_broadcast() ? operation.data : operation.shard(rank, ranks_);
      copy_bytes({copy_of(rank) + operation.offset_of(part), part.size()}, part.data());
    }
  }

  void run_small(const Operation& operation) {
    exchange_first(operation.call, operation.data);
    if (!operation.reduces()) return read_copies(operation);
    std::byte* const result = operation.data.data();
    sum_copies(operation, operation.data.size(), {&result, 1});
  }

  /// Each rank sums its shard straight from the others' arrays, and writes it straight back.
  void run_in_place(const Operation& operation, std::ptrdiff_t stride) {
    const auto point_at = [&](std::byte* own) {
      point_copies_at([&](int rank) { return own + (rank - rank_) * stride; });
    };
    if (operation.reduces()) {
      const std::span<std::byte> shard = operation.shard(rank_, ranks_);
      const std::size_t most = operation.on_progress != nullptr ? reported_bytes : shard.size();
      for (std::size_t done = 0; done < shard.size(); done += most) {
        const std::span<std::byte> piece = window(shard, done, most);
        point_at(piece.data());
        sum_copies(operation, piece.size(),
                   operation.gathers ? copies_ : std::span{&copy_of(rank_), 1});
        if (operation.on_progress != nullptr)
          (*operation.on_progress)(operation.offset_of(piece) + piece.size());
      }
    } else {
      point_at(operation.data.data());
      read_copies(operation);
    }
    staging_.exchange();  // No rank may go on while another still uses its array.
  }

  /// A staging buffer has a slot for each shard, and each round moves a slot's worth of every
  /// shard.
  [[nodiscard]] std::size_t slot_bytes() const {
    return StagingBuffers::payload_bytes / copies_.size() / Memory::alignment * Memory::alignment;
  }

  [[nodiscard]] std::byte* slot_in(StagingBuffers::Buffer& buffer, int shard) const {
    return buffer.payload.data() + slot_bytes() * static_cast<std::size_t>(shard);
  }

  [[nodiscard]] std::span<std::byte> piece_of(const Operation& operation, int shard,
                                              std::size_t round) const {
    return window(operation.shard(shard, ranks_), round * slot_bytes(), slot_bytes());
  }

  [[nodiscard]] std::size_t rounds_of(const Operation& operation) const {
    return divide_up(operation.shard(0, ranks_).size(), slot_bytes());
  }

  /// For an all-reduce, a rank writes each sum over the terms that it has just read, and their
  /// owners fetch it as they fill that buffer again, two rounds later. A cache line then changes
  /// cores twice, and not four times.
  void reduce_in_pieces(const Operation& operation) {
    const std::size_t rounds = rounds_of(operation);
    const auto refill_slots = [&](std::size_t round) {
      for_each_peer([&](int peer) {
        const bool has_sum = operation.gathers && round >= 2;
        refill(slot_in(staging_.outgoing(), peer),
               has_sum ? piece_of(operation, peer, round - 2) : std::span<std::byte>{},
               piece_of(operation, peer, round));
      });
    };
    for (std::size_t round = 0; round < rounds; ++round) {
      refill_slots(round);
      staging_.exchange();
      const std::span<std::byte> own = piece_of(operation, rank_, round);
      point_copies_at([&](int rank) {
        return rank == rank_ ? own.data() : slot_in(staging_.incoming(rank), rank_);
      });
      sum_copies(operation, own.size(),
                 operation.gathers ? copies_ : std::span{&copy_of(rank_), 1});
    }
    if (!operation.gathers) return;
    refill_slots(rounds);
    staging_.exchange();
    refill_slots(rounds + 1);
  }

  void gather_in_pieces(const Operation& operation) {
    for (std::size_t round = 0; round < rounds_of(operation); ++round) {
      copy_bytes(piece_of(operation, rank_, round), slot_in(staging_.outgoing(), rank_));
      staging_.exchange();
      for_each_peer([&](int peer) {
        const std::span<std::byte> piece = piece_of(operation, peer, round);
        copy_bytes({slot_in(staging_.incoming(peer), peer), piece.size()}, piece.data());
      });
    }
  }

  void broadcast_in_pieces(const Operation& operation) {
    const int root = operation.root;
    for (std::size_t done = 0; done < operation.data.size();
         done += StagingBuffers::payload_bytes) {
      const auto piece = window(operation.data, done, StagingBuffers::payload_bytes);
      if (rank_ == root) copy_bytes(piece, staging_.outgoing().payload.data());
      staging_.exchange();
      if (rank_ != root) {
        copy_bytes({staging_.incoming(root).payload.data(), piece.size()}, piece.data());
      }
    }
  }

  void for_each_peer(const auto& action) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != rank_) action(rank);
    }
  }

  World* world_;
  Supervisor* supervisor_;
  Group machine_;
  int rank_;
  int ranks_;
  StagingBuffers staging_;
  std::vector<Allocation> allocations_;
  std::uint64_t next_id_ = 0;
  std::vector<std::byte*> copies_;  // Each rank's copy of the current data starts here.
};

}  // namespace ddp::detail
