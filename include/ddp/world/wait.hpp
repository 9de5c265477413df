#pragma once

#include <chrono>

#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// The backoff of one wait for a peer. It spins first, because a running peer answers in
/// microseconds. Then it yields, and then it lets its caller sleep, because the peer may need this
/// core.
class Wait {
 public:
  /// The longest that a caller may sleep between two calls of `should_sleep`.
  static constexpr std::chrono::milliseconds nap{20};

  /// `spins` is the number of attempts that are cheap enough to make without yielding the core.
  explicit Wait(Supervisor& supervisor, int spins = 0) : supervisor_{&supervisor}, spins_{spins} {}

  /// Returns a wait that never counts as a stall, for a library that may be moving data unseen.
  DDP_DECL static Wait for_library(Supervisor& supervisor);

  /// Call it after each attempt that found nothing. Throws if the job has failed or timed out.
  [[nodiscard]] DDP_DECL bool should_sleep();

 private:
  Supervisor* supervisor_;
  int spins_;
  bool sees_progress_ = true;
  LapTimer timer_;
  Seconds waited_{};
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/wait.ipp"
#endif
