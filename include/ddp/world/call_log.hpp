#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>

#include "ddp/world/call.hpp"

namespace ddp::detail {

/// How far a rank has come in its world's one order of calls.
struct Progress {
  std::uint64_t calls = 0;
  Call last{.name = "launch"};
};

/// The recent collective calls of one rank. Any thread may use it.
class CallLog {
 public:
  void record(const Call& call) {
    const std::lock_guard lock{mutex_};
    recent_[++calls_ % recent_.size()] = call;
  }

  [[nodiscard]] Progress progress() const {
    const std::lock_guard lock{mutex_};
    return {calls_, recent_[calls_ % recent_.size()]};
  }

  /// What this rank called at the place where `peer` stands, if that was something else.
  [[nodiscard]] std::optional<Call> conflict_with(const Progress& peer) const {
    const std::lock_guard lock{mutex_};
    if (peer.calls > calls_ || calls_ - peer.calls >= recent_.size()) return std::nullopt;
    const Call& own = recent_[peer.calls % recent_.size()];
    return own == peer.last ? std::nullopt : std::optional{own};
  }

 private:
  mutable std::mutex mutex_;
  std::uint64_t calls_ = 0;
  std::array<Call, 64> recent_{Progress{}.last};
};

/// While it lives, this thread's collective calls are parts of a larger call, and take no place of
/// their own in the world's order. Buckets need that: they run beside the closure, so their place
/// among the closure's own calls would depend on timing.
class UnloggedCalls {
 public:
  UnloggedCalls() { ++depth; }
  UnloggedCalls(const UnloggedCalls&) = delete;
  UnloggedCalls& operator=(const UnloggedCalls&) = delete;
  ~UnloggedCalls() { --depth; }

  static bool active() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

}  // namespace ddp::detail
