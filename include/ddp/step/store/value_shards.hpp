#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/transport/shared_block.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The memory of this rank's values under `Zero3`. The `Parameter`s keep it after their trainer has
/// ended, since a destructor cannot gather.
///
/// If all ranks are on one host, they share this memory, so that any of them can later assemble a
/// value by itself. Otherwise that takes a collective call, which a new trainer makes.
class ValueShards : public std::enable_shared_from_this<ValueShards> {
 public:
  /// Collective.
  explicit ValueShards(const StepContext& context)
      : rank_{context.world->rank()},
        ranks_{context.world->size()},
        space_{context.backend->space()},
        timeout_{supervisor_of(*context.world).timeout()},
        owned_{*context.layout,
               [](const Bucket& bucket) {
                 return Array{nullptr, bucket.own_size, bucket.format.value};
               },
               [&](std::size_t bytes) { return allocate(*context.world, bytes); }} {}

  [[nodiscard]] const BucketArrays& owned() const { return owned_; }

  /// Counts a change of the values, on every rank. A reader waits until its peers have counted as
  /// many.
  void note_change() {
    if (block_) ++changes_of(rank_);
  }

  [[nodiscard]] ShardHandle::Recovery recovery_of(const Bucket& bucket, const Slot& slot,
                                                  const std::string& name) {
    return [self = shared_from_this(), own = owned_[bucket], slot, name](
               std::byte* to, const MemorySpace& space, World* world) {
      for (std::int64_t done = 0; done < slot.size;) {
        const std::int64_t start = (slot.offset + done) % own.size;
        const std::int64_t size = std::min({slot.size - done, own.size - start, most_at_once});
        self->fetch({name, own.part(start, size).bytes(),
                     static_cast<int>((slot.offset + done) / own.size)},
                    to + own.type.size_of(done), space, world);
        done += size;
      }
    };
  }

 private:
  static constexpr std::int64_t most_at_once = std::int64_t{1} << 22U;

  /// The bytes of rank `owner` that lie where `place` lies on this rank.
  struct Run {
    std::string_view name;
    std::span<const std::byte> place;
    int owner;
  };

  Memory allocate(World& world, std::size_t bytes) {
    if (space_.gpu() != MemorySpace::host || ranks_ == 1 || world.local_size() < ranks_)
      return space_.allocate(bytes);
    const SharedBlock& block = block_.emplace(share_memory(
        world, Group::of_all(rank_, ranks_), Memory::alignment + bytes, /*reads_all=*/false));
    return {{block.start, block.part(rank_) + Memory::alignment}, bytes};
  }

  /// Returns a rank's count of changes, which lies before its values. Requires `block_`.
  [[nodiscard]] std::atomic<std::uint64_t>& changes_of(int rank) const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(
        block_->part(rank));  // NOLINT(*-optional-access)
  }

  void fetch(const Run& run, std::byte* to, const MemorySpace& space, World* world) const {
    if (ranks_ == 1) return space.copy(run.place, to, space_);
    if (block_) {
      await_owner(run);
      const std::byte* start = run.place.data() + (block_->part(run.owner) - block_->part(rank_));
      return space.copy({start, run.place.size()}, to, space_);
    }
    if (world == nullptr || world->rank() != rank_ || world->size() != ranks_) {
      throw_error(
          "the value of '", run.name,
          "' is in the shards of a ddp::Zero3 trainer that has "
          "ended; build a new trainer on the same world, and read or export it through that");
    }
    std::vector<std::byte> own(run.owner == rank_ ? run.place.size() : 0);
    if (!own.empty()) MemorySpace{}.copy(run.place, own.data(), space_);
    space.copy(world->broadcast(own, run.owner), to, {});
  }

  void await_owner(const Run& run) const {
    for (const Stopwatch watch;
         changes_of(run.owner) < changes_of(rank_) && watch.elapsed() < timeout_;)
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    if (changes_of(run.owner) != changes_of(rank_)) throw_torn(run.name);
  }

  int rank_;
  int ranks_;
  MemorySpace space_;
  Seconds timeout_;
  std::optional<SharedBlock> block_;
  BucketArrays owned_;
};

}  // namespace ddp::detail
