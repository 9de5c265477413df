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
#include "ddp/world/topology.hpp"

namespace ddp::detail {

inline std::string describe_mismatch(const Topology& topology, int rank, const Call& call,
                                     int other_rank, const Call& other_call) {
  const bool look_alike = concat(call) == concat(other_call);
  const auto side = [&](int who, const Call& what) {
    if (what == exit_call) return concat(topology.describe(who), " has finished");
    const std::string object = look_alike ? concat(" on object ", what.object) : "";
    return concat(topology.describe(who), " called ", what, object);
  };
  const std::string ours = side(rank, call);
  const std::string theirs = side(other_rank, other_call);
  return concat("the ranks made different calls: ", rank < other_rank ? ours : theirs, ", but ",
                rank < other_rank ? theirs : ours);
}

/// How far a rank has come in its world's sequence of collective calls.
struct CallProgress {
  std::uint64_t calls = 0;
  Call last{.name = "launch"};
  /// A later call outside that sequence: a send or a receive in progress, or a group's call.
  Call unordered{};

  [[nodiscard]] const Call& latest() const { return unordered != Call{} ? unordered : last; }

  /// Returns the peer of the send or receive in progress, if there is one.
  [[nodiscard]] std::optional<int> partner() const {
    return unordered.object > 0 ? std::optional{unordered.root} : std::nullopt;
  }

  friend bool operator==(const CallProgress&, const CallProgress&) = default;
};

inline void append(std::string& text, const CallProgress& progress) {
  text += progress.unordered != Call{} ? concat(progress.unordered)
                                       : concat(progress.last, " (call ", progress.calls, ")");
}

struct RankProgress {
  std::int64_t rank = 0;
  CallProgress progress{};

  /// A rank that a peer has sent may be any number, so this must not overflow.
  [[nodiscard]] bool follows(const RankProgress& other) const {
    return rank > other.rank && rank - 1 == other.rank;
  }
};

/// Describes sorted ranks: "; ranks 0-2, 4 were in step (call 57); rank 3 was in sum (call 56)".
inline std::string describe_others(std::vector<RankProgress> ranks) {
  std::string text;
  while (!ranks.empty()) {
    const CallProgress position = ranks.front().progress;
    const auto is_there = [&](const RankProgress& other) { return other.progress == position; };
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
                   are_several ? " were in " : " was in ", position);
  }
  return text;
}

/// The recent collective calls of one rank in one world. Any thread may use it.
///
/// A group's log includes the calls of the world that it came from, so a rank that skips a call of
/// its group is caught at its next call outside the group. Only the thread that split the world is
/// logged, because the order among several threads' calls depends on timing.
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
    if (outer_ == nullptr || is_owner_thread()) append_here_and_in_groups(call);
    note_in_outer_worlds(call);
  }

  void record_exit() {
    const std::lock_guard lock{mutex_};
    if (!has_exited()) append(exit_call);
  }

  /// Sets `CallProgress::unordered`. An empty call clears it.
  void set_unordered(const Call& call) {
    {
      const std::lock_guard lock{mutex_};
      unordered_ = call;
    }
    if (call != Call{}) note_in_outer_worlds(call);
  }

  [[nodiscard]] CallProgress progress() const {
    const std::lock_guard lock{mutex_};
    return {calls_, recent_[calls_ % recent_.size()], unordered_};
  }

  /// Returns the call of this rank that conflicts with the peer's last call, if there is one.
  [[nodiscard]] std::optional<Call> conflict_with(const CallProgress& peer) const {
    const std::lock_guard lock{mutex_};
    const std::uint64_t position = peer.last == exit_call ? calls_ : peer.calls;
    if (peer.calls > calls_ || calls_ - position >= recent_.size()) return std::nullopt;
    const Call& own = recent_[position % recent_.size()];
    // Ranks may leave a group before or after any call outside it.
    const auto needs_no_peer = [](const Call& call) {
      return call == exit_call || call.object == Call::outside_group;
    };
    if (own == peer.last || (needs_no_peer(own) && needs_no_peer(peer.last))) return std::nullopt;
    return own;
  }

 private:
  [[nodiscard]] bool is_owner_thread() const { return std::this_thread::get_id() == owner_thread_; }

  [[nodiscard]] bool has_exited() const { return recent_[calls_ % recent_.size()] == exit_call; }

  void append(const Call& call) {
    recent_[++calls_ % recent_.size()] = call;
    unordered_ = {};
  }

  void append_here_and_in_groups(Call call) {  // NOLINT(misc-no-recursion)
    const std::lock_guard lock{mutex_};
    if (has_exited()) return;
    append(call);
    call.object = Call::outside_group;
    for (CallLog* group : groups_) {
      if (group->is_owner_thread()) group->append_here_and_in_groups(call);
    }
  }

  void note_in_outer_worlds(Call call) const {
    call.object = Call::inside_group;
    for (CallLog* world = outer_; world != nullptr; world = world->outer_) {
      const std::lock_guard lock{world->mutex_};
      world->unordered_ = call;
    }
  }

  CallLog* outer_;
  std::thread::id owner_thread_ = std::this_thread::get_id();
  mutable std::mutex mutex_;  // It is locked before any group's mutex.
  std::vector<CallLog*> groups_;
  std::uint64_t calls_ = 0;
  std::array<Call, 64> recent_{CallProgress{}.last};
  Call unordered_{};
};

}  // namespace ddp::detail
