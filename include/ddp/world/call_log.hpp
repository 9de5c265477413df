#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ddp/detail/text.hpp"
#include "ddp/world/call.hpp"

namespace ddp::detail {

/// How far a rank has come in its world's one order of calls.
struct CallProgress {
  std::uint64_t calls = 0;
  Call last{.name = "launch"};
  /// A later call that has no place in that order: a send or a receive in progress, or a group's.
  Call aside{};

  [[nodiscard]] const Call& latest() const { return aside != Call{} ? aside : last; }

  /// The rank that its send or receive waits for, if it is in one.
  [[nodiscard]] std::optional<int> partner() const {
    return aside.object > 0 ? std::optional{aside.root} : std::nullopt;
  }

  friend bool operator==(const CallProgress&, const CallProgress&) = default;
};

inline void append(std::string& text, const CallProgress& progress) {
  text += progress.aside != Call{} ? concat(progress.aside)
                                   : concat(progress.last, " (call ", progress.calls, ")");
}

struct RankProgress {
  std::int64_t rank = 0;
  CallProgress progress{};

  /// A rank from the wire may be any number, so this must not overflow.
  [[nodiscard]] bool follows(const RankProgress& other) const {
    return rank > other.rank && rank - 1 == other.rank;
  }
};

/// "; ranks 0-2, 4 were in step (call 57); rank 3 was in barrier (call 56)", for ranks in order.
inline std::string describe_others(std::vector<RankProgress> ranks) {
  std::string text;
  while (!ranks.empty()) {
    const CallProgress place = ranks.front().progress;
    const auto is_there = [&](const RankProgress& other) { return other.progress == place; };
    std::string list;
    for (auto first = ranks.begin();
         (first = std::find_if(first, ranks.end(), is_there)) != ranks.end();) {
      auto last = first;
      while (last + 1 != ranks.end() && is_there(last[1]) && last[1].follows(*last)) ++last;
      list += concat(list.empty() ? "" : ", ", first->rank,
                     last > first ? concat("-", last->rank) : "");
      first = last + 1;
    }
    const bool are_several = std::erase_if(ranks, is_there) > 1;
    text += concat(are_several ? "; ranks " : "; rank ", list,
                   are_several ? " were in " : " was in ", place);
  }
  return text;
}

/// The recent collective calls of one rank in one world. Any thread may use it.
///
/// A group's order takes in the calls of the world that it came from, so that a rank which skips a
/// call of its group is found at its next one outside. Only the thread that split counts, since the
/// order among several threads' calls depends on timing.
class CallLog {
 public:
  explicit CallLog(CallLog* outer = nullptr) : outer_{outer} {
    if (outer_ == nullptr) return;
    const std::lock_guard lock{outer_->mutex_};
    outer_->groups_.push_back(this);
  }
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog() {
    if (outer_ == nullptr) return;
    const std::lock_guard lock{outer_->mutex_};
    std::erase(outer_->groups_, this);
  }

  void record(const Call& call) {
    if (outer_ == nullptr || is_home()) append_here_and_in_groups(call);
    tell_outer_worlds(call);
  }

  void record_exit() {
    const std::lock_guard lock{mutex_};
    if (!has_exited()) append(exit_call);
  }

  /// See `CallProgress::aside`. An empty call clears it.
  void set_aside(const Call& call) {
    {
      const std::lock_guard lock{mutex_};
      aside_ = call;
    }
    if (call != Call{}) tell_outer_worlds(call);
  }

  [[nodiscard]] CallProgress progress() const {
    const std::lock_guard lock{mutex_};
    return {calls_, recent_[calls_ % recent_.size()], aside_};
  }

  /// What this rank called at the place where `peer` stands, or after its exit, if they cannot
  /// meet.
  [[nodiscard]] std::optional<Call> conflict_with(const CallProgress& peer) const {
    const std::lock_guard lock{mutex_};
    const std::uint64_t place = peer.last == exit_call ? calls_ : peer.calls;
    if (peer.calls > calls_ || calls_ - place >= recent_.size()) return std::nullopt;
    const Call& own = recent_[place % recent_.size()];
    // Ranks may leave a group before or after any call outside it.
    const auto needs_no_peer = [](const Call& call) {
      return call == exit_call || call.object == Call::outside_group;
    };
    if (own == peer.last || (needs_no_peer(own) && needs_no_peer(peer.last))) return std::nullopt;
    return own;
  }

 private:
  [[nodiscard]] bool is_home() const { return std::this_thread::get_id() == home_; }

  [[nodiscard]] bool has_exited() const { return recent_[calls_ % recent_.size()] == exit_call; }

  void append(const Call& call) {
    recent_[++calls_ % recent_.size()] = call;
    aside_ = {};
  }

  void append_here_and_in_groups(Call call) {  // NOLINT(misc-no-recursion)
    const std::lock_guard lock{mutex_};
    if (has_exited()) return;
    append(call);
    call.object = Call::outside_group;
    for (CallLog* group : groups_) {
      if (group->is_home()) group->append_here_and_in_groups(call);
    }
  }

  void tell_outer_worlds(Call call) const {
    call.object = Call::inside_group;
    for (CallLog* world = outer_; world != nullptr; world = world->outer_) {
      const std::lock_guard lock{world->mutex_};
      world->aside_ = call;
    }
  }

  CallLog* outer_;
  std::thread::id home_ = std::this_thread::get_id();
  mutable std::mutex mutex_;  // Taken before any group's.
  std::vector<CallLog*> groups_;
  std::uint64_t calls_ = 0;
  std::array<Call, 64> recent_{CallProgress{}.last};
  Call aside_{};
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
