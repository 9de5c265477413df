#pragma once

#include <compare>
#include <cstdint>
#include <type_traits>

#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/world/cluster/handshake.hpp"

namespace ddp::detail {

/// Names one process for as long as it is in a job, and is never used again. Elders come first.
struct MemberId {
  /// 0 for those who started the job.
  std::uint32_t intake = 0;
  std::uint32_t first_rank = 0;
  std::uint64_t nonce = 0;

  friend bool operator==(const MemberId&, const MemberId&) = default;
  friend auto operator<=>(const MemberId&, const MemberId&) = default;
};

/// It only ever moves down this list. A member that is silent may still be running.
enum class Fate : std::uint32_t { present, silent, dead };  // NOLINT(performance-enum-size)

/// A process of an elastic job, as the others know it.
struct Member {
  MemberId id{};
  Fate fate = Fate::present;
  /// Where it listens for the other members, and as rank 0 for the ranks of its world.
  SocketAddress address{};
  Port hub_port = 0;
  HostName host{};
  Digest machine{};
};

static_assert(std::has_unique_object_representations_v<Member>, "it is sent as it is");

}  // namespace ddp::detail
