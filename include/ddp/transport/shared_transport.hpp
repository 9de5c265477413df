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
#include "ddp/device/memory.hpp"
#include "ddp/transport/mailboxes.hpp"
#include "ddp/transport/operation.hpp"
#include "ddp/transport/shared_block.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Collectives through memory that the ranks of one machine share. Sums run in rank order.
///
/// An operation takes one of three routes. A small one travels whole in the first round. A large
/// one that lies in `allocate`d memory is done in place. Any other goes through the mailboxes,
/// piece by piece.
class SharedTransport {
 public:
  /// Collective over the world. From here on, ranks are known by their places in `machine`.
  SharedTransport(World& world, Group machine)
      : world_{&world},
        machine_{std::move(machine)},
        rank_{machine_.own},
        ranks_{machine_.size()},
        mailboxes_{world, machine_},
        copies_(static_cast<std::size_t>(ranks_)) {}

  explicit SharedTransport(World& world) : SharedTransport{world, whole_world(world)} {}

  Memory allocate(std::size_t bytes) {
    const SharedBlock block = share_memory(*world_, machine_, bytes);
    std::erase_if(allocations_, [](const Allocation& old) { return old.owner.expired(); });
    allocations_.push_back({next_id_++, block.start, block.part(rank_), block.stride});
    return {{block.start, block.part(rank_)}, bytes};
  }

  void run(const Operation& operation) {
    if (ranks_ == 1) return;
    if (operation.data.size() * copies_.size() <= small_bytes) return run_small(operation);

    const Allocation* block = allocation_holding(operation.data);
    const Location location =
        block != nullptr ? Location{block->id, block->offset_of(operation.data)} : Location{};
    open(operation.call, bytes_of(location));
    const auto lies_alike = [&](const std::byte* message) {
      return read_as<Location>({message, sizeof location}) == location;
    };
    if (block != nullptr && std::all_of(copies_.begin(), copies_.end(), lies_alike)) {
      run_in_place(operation, static_cast<std::ptrdiff_t>(block->stride));
    } else if (operation.is_broadcast()) {
      broadcast_in_pieces(operation);
    } else {
      run_in_pieces(operation);
    }
  }

 private:
  /// Up to this many bytes over all ranks, reading everything beats a second round.
  static constexpr std::size_t small_bytes = std::size_t{16} << 10U;

  /// Where an array lies among the allocations.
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

  /// Points `copies_` at `where(rank)` for each rank.
  void aim(const auto& where) {
    for (int rank = 0; rank < ranks_; ++rank) copy_of(rank) = where(rank);
  }

  /// The first round, in which the ranks compare their calls. It points `copies_` at their
  /// messages.
  void open(const Call& call, std::span<const std::byte> message) {
    Mailboxes::Box& own = mailboxes_.outbox();
    copy_bytes(message, own.room_for(message.size()));
    own.call = call;  // Last, since a waiting peer takes that cache line back at once.
    mailboxes_.exchange();
    aim([&](int rank) {
      Mailboxes::Box& peer = mailboxes_.inbox(rank);
      supervisor_of(*world_).expect_same(call, machine_.rank_at(rank), peer.call);
      return peer.room_for(message.size());
    });
  }

  /// Sums `bytes` bytes of all `copies_` into each of `destinations`.
  void sum_copies(const Operation& operation, std::size_t bytes,
                  std::span<std::byte* const> destinations) {
    operation.sum({copies_, destinations, bytes / operation.element_bytes});
  }

  /// A broadcast or an all-gather, when `copies_` point at each rank's whole array.
  void read_copies(const Operation& operation) {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == rank_ || (operation.is_broadcast() && rank != operation.root)) continue;
      const auto part = operation.is_broadcast() ? operation.data : operation.shard(rank, ranks_);
      copy_bytes({copy_of(rank) + operation.offset_of(part), part.size()}, part.data());
    }
  }

  void run_small(const Operation& operation) {
    open(operation.call, operation.data);
    if (!operation.reduces()) return read_copies(operation);
    std::byte* const result = operation.data.data();
    sum_copies(operation, operation.data.size(), {&result, 1});
  }

  /// Each rank sums its shard straight from the others' arrays, and writes it straight back.
  void run_in_place(const Operation& operation, std::ptrdiff_t stride) {
    const auto part = operation.reduces() ? operation.shard(rank_, ranks_) : operation.data;
    aim([&](int rank) { return part.data() + (rank - rank_) * stride; });
    if (operation.reduces()) {
      sum_copies(operation, part.size(),
                 operation.gathers ? copies_ : std::span{&copy_of(rank_), 1});
    } else {
      read_copies(operation);
    }
    mailboxes_.exchange();  // No rank may go on while another still uses its array.
  }

  /// A mailbox has a cell for each shard, and each pass moves one cell's worth of every shard.
  void run_in_pieces(const Operation& operation) {
    const std::size_t cell =
        Mailboxes::payload_bytes / copies_.size() / Memory::alignment * Memory::alignment;
    const auto cell_in = [&](Mailboxes::Box& box, int shard) {
      return box.payload.data() + cell * static_cast<std::size_t>(shard);
    };
    for (std::size_t done = 0; done < operation.shard(0, ranks_).size(); done += cell) {
      const auto piece = [&](int shard) {
        return window(operation.shard(shard, ranks_), done, cell);
      };
      const std::span<std::byte> own = piece(rank_);
      if (operation.reduces()) {
        for_each_peer(
            [&](int peer) { copy_bytes(piece(peer), cell_in(mailboxes_.outbox(), peer)); });
        mailboxes_.exchange();
        aim([&](int rank) {
          return rank == rank_ ? own.data() : cell_in(mailboxes_.inbox(rank), rank_);
        });
        sum_copies(operation, own.size(), {&copy_of(rank_), 1});
      }
      if (operation.gathers) {
        copy_bytes(own, cell_in(mailboxes_.outbox(), rank_));
        mailboxes_.exchange();
        for_each_peer([&](int peer) {
          copy_bytes({cell_in(mailboxes_.inbox(peer), peer), piece(peer).size()},
                     piece(peer).data());
        });
      }
    }
  }

  void broadcast_in_pieces(const Operation& operation) {
    const int root = operation.root;
    for (std::size_t done = 0; done < operation.data.size(); done += Mailboxes::payload_bytes) {
      const auto piece = window(operation.data, done, Mailboxes::payload_bytes);
      if (rank_ == root) copy_bytes(piece, mailboxes_.outbox().payload.data());
      mailboxes_.exchange();
      if (rank_ != root) {
        copy_bytes({mailboxes_.inbox(root).payload.data(), piece.size()}, piece.data());
      }
    }
  }

  void for_each_peer(const auto& action) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != rank_) action(rank);
    }
  }

  World* world_;
  Group machine_;
  int rank_;
  int ranks_;
  Mailboxes mailboxes_;
  std::vector<Allocation> allocations_;
  std::uint64_t next_id_ = 0;
  std::vector<std::byte*> copies_;  // For each rank, where its copy of the data in hand is.
};

}  // namespace ddp::detail
