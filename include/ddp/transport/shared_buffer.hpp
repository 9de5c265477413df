#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// A wait in shared memory makes this many attempts before it yields its core.
inline constexpr int shared_memory_spins = 256;

/// A place in zeroed shared memory, in which one rank publishes numbered messages for others. The
/// writer must know by other means that the readers have finished with the previous message.
template <std::size_t PayloadBytes>
struct SharedBuffer {  // NOLINT(*.Padding, *-member-init): it is never constructed.
  /// With more, a waiting reader takes lines away from a writer that is still filling them.
  static constexpr std::size_t most_prefetched = 256;
  /// Above this, `memcpy` overwrites whole lines without fetching them.
  static constexpr std::size_t most_prepared = 2048;

  FutexWord number;
  Call call;
  /// A short message goes here, in the rest of the cache line that the readers poll.
  std::array<std::byte, 16> small_payload;
  alignas(Memory::alignment) std::array<std::byte, PayloadBytes> payload;
  /// This and `number` are sequentially consistent: either the writer sees the sleeper, or the
  /// kernel sees the new number and does not let it sleep. It has a cache line of its own, since
  /// the writer reads it just when a reader takes the first one.
  alignas(Memory::alignment) std::atomic<std::uint32_t> sleepers;

  std::byte* storage_for(std::size_t bytes) {
    return bytes <= small_payload.size() ? small_payload.data() : payload.data();
  }

  void write(const Call& of, std::span<const std::byte> message) {
    copy_bytes(message, storage_for(message.size()));
    call = of;  // This comes last, since a waiting reader takes the cache line at once.
  }

  /// Takes back the readers' copies of the cache lines that a message of `bytes` bytes would fill,
  /// so that writing one need not wait for that.
  void prepare_to_write(std::size_t bytes) const {
    if (bytes <= most_prefetched || bytes > most_prepared) return;
    for (std::size_t at = 0; at < bytes; at += 64) {
#if defined(__x86_64__)
      asm volatile("prefetchw %0" : : "m"(payload[at]));  // The builtin needs a compiler flag.
#else
      __builtin_prefetch(&payload[at], 1);
#endif
    }
  }

  /// Ends the waits for message `next`, and publishes everything that this rank has written so far.
  void publish(std::uint32_t next) {
    number = next;
    if (sleepers > 0) futex_wake_all(number);
  }

  /// Returns the number of the last message. If the awaited one has a few cache lines, which
  /// `bytes` tells, this fetches them too.
  [[nodiscard]] std::uint32_t poll(std::size_t bytes) const {
    if (bytes > small_payload.size() && bytes <= most_prefetched) {
      for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(&payload[at]);
    }
    return number.load();
  }

  /// Waits for message `wanted`, and calls `before_sleep` before each sleep.
  void await(std::uint32_t wanted, std::size_t bytes, Supervisor& supervisor,
             const auto& before_sleep) {
    Wait wait{supervisor, shared_memory_spins};
    for (std::uint32_t seen = poll(bytes); seen != wanted; seen = poll(bytes)) {
      if (!wait.should_sleep()) continue;
      before_sleep();
      ++sleepers;
      futex_wait(number, seen, Wait::nap);
      --sleepers;
    }
  }
};

}  // namespace ddp::detail
