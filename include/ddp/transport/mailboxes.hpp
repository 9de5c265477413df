#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "ddp/detail/posix/thread.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/transport/shared_block.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/wait.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Lets the ranks of one machine proceed in rounds. In a round, each rank fills its outbox, calls
/// `exchange`, and may then read every rank's inbox until it calls `exchange` again.
///
/// Rounds alternate between two boxes. Nobody can write a box again before all have entered the
/// round in between, so one barrier a round is enough.
class Mailboxes {
 public:
  /// Small enough that a round's data is still in cache when the peers read it.
  static constexpr std::size_t payload_bytes = std::size_t{512} << 10U;

  struct Box {
    FutexWord round;
    std::atomic<std::uint32_t> sleepers;
    Call call;
    /// The rest of the cache line that the peers watch.
    std::array<std::byte, 16> note;
    alignas(Memory::alignment) std::array<std::byte, payload_bytes> payload;

    std::byte* room_for(std::size_t bytes) {
      return bytes <= note.size() ? note.data() : payload.data();
    }
  };

  /// Ranks are known here by their places in `machine`.
  Mailboxes(World& world, const Group& machine)
      : supervisor_{&supervisor_of(world)},
        own_{machine.own},
        ranks_{machine.size()},
        block_{share_memory(world, machine, 2 * sizeof(Box))} {}

  /// A copy would count rounds of its own in the same boxes.
  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;
  Mailboxes(Mailboxes&&) = default;
  Mailboxes& operator=(Mailboxes&&) = default;
  ~Mailboxes() = default;

  [[nodiscard]] Box& outbox() const { return box(own_, round_ + 1); }
  [[nodiscard]] Box& inbox(int rank) const { return box(rank, round_); }

  /// A barrier that publishes all that this rank wrote before it.
  void exchange() {
    Box& own = outbox();
    own.round = ++round_;
    if (own.sleepers > 0) futex_wake_all(own.round);
    for (int rank = 0; rank < ranks_; ++rank) await(inbox(rank));
  }

 private:
  static constexpr int spins = 256;

  [[nodiscard]] Box& box(int rank, std::uint32_t round) const {
    return reinterpret_cast<Box*>(block_.part(rank))[round % 2];
  }

  /// `round` and `sleepers` are sequentially consistent: either the owner sees the sleeper, or
  /// the kernel sees the new round and does not let it sleep.
  void await(Box& peer) const {
    Wait wait{*supervisor_, spins};
    for (std::uint32_t seen = peer.round; seen != round_; seen = peer.round) {
      if (!wait.should_sleep()) continue;
      ++peer.sleepers;
      futex_wait(peer.round, seen, Wait::nap);
      --peer.sleepers;
    }
  }

  Supervisor* supervisor_;
  int own_;
  int ranks_;
  SharedBlock block_;
  std::uint32_t round_ = 0;
};

}  // namespace ddp::detail
