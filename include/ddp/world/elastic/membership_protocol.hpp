#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/world/cluster/handshake.hpp"

namespace ddp::detail {

/// Identifies one process of a job, and is never used again. Older members sort first.
struct MemberId {
  /// The version of the member list at which it joined, or 0 for an initial member.
  std::uint32_t joined_at = 0;
  std::uint32_t first_rank = 0;
  std::uint64_t nonce = 0;

  friend bool operator==(const MemberId&, const MemberId&) = default;
  friend auto operator<=>(const MemberId&, const MemberId&) = default;
};

/// A member's liveness only moves down this list. A silent member may still be running.
enum class Liveness : std::uint32_t { present, silent, dead };  // NOLINT(performance-enum-size)

/// A process of an elastic job, as the others know it.
struct Member {
  MemberId id{};
  Liveness liveness = Liveness::present;
  /// It listens here for other members, and on `rendezvous_port` when it is rank 0 of a world.
  SocketAddress address{};
  Port rendezvous_port = 0;
  HostName host{};
  Digest machine{};
};

static_assert(std::has_unique_object_representations_v<Member>, "it is sent as it is");

/// Whether the members that one holds to be present are a quorum. A joiner cannot tell yet.
enum class Quorum : std::uint32_t { unknown, held, lost };  // NOLINT(*-enum-size)

/// The protocol's only message. The reports from one member to another arrive in order, until
/// possibly one and all that follow it are lost.
struct MembershipReport {
  MemberId sender{};
  std::uint64_t version = 0;
  Quorum quorum = Quorum::unknown;
  /// What the sender has learned since its last report to this receiver.
  std::vector<Member> changes{};
};

/// One member's view of who has joined and who is lost, and its part in agreeing on that view. It
/// is a state machine with no sockets and no clock.
///
/// Knowledge only grows, and each member passes on all that it learns. The version counts joins and
/// losses. So a peer that reports this member's version has this member's view, and the view is
/// agreed once all present members have reported it.
///
/// No two groups may go on apart. Any view that a member has announced may have been agreed without
/// its knowledge, so it needs a majority of each, back to the last one that it saw agreed. The dead
/// do not count: a member that evicts another notifies that one first, so a link that ends without
/// such a notice led to a process that took part in no other group.
class MembershipProtocol {
 public:
  enum class Outcome : std::uint8_t { pending, agreed, evicted };
  using Send = FunctionRef<void(const Member& receiver, const MembershipReport&)>;

  /// An initial member knows all initial members. A joiner knows itself and one older member.
  MembershipProtocol(MemberId self, std::span<const Member> known) : self_{self} {
    for (const Member& member : known) learn(member);
    if (self.joined_at > 0) return;
    views_.push_back(present_ids());
    for (auto& [id, entry] : entries_) entry.sent = log_.size();
  }

  void receive(const MembershipReport& report) {
    if (report.sender == self_ || is_lost(report.sender)) return;
    const auto evicts_this_one = [&](const Member& member) {
      return member.id == self_ && member.liveness != Liveness::present;
    };
    if (std::any_of(report.changes.begin(), report.changes.end(), evicts_this_one))
      return lose(report.sender, Liveness::silent);
    for (const Member& member : report.changes) learn(member);
    if (const auto sender = entries_.find(report.sender); sender != entries_.end()) {
      sender->second.version = report.version;
      sender->second.quorum = report.quorum;
    }
  }

  /// Marks a peer as lost. `Liveness::dead` means that its process has ended and all its reports
  /// have been received. A peer that has never reported counts only as silent, because it may have
  /// gone on without this member, unless `is_sole_group` rules that out.
  void lose(MemberId peer, Liveness liveness, bool is_sole_group = false) {
    if (peer == self_ || !is_present(peer)) return;
    const Entry& entry = entries_.at(peer);
    Member member = entry.member;
    member.liveness = entry.version > 0 || is_sole_group ? liveness : Liveness::silent;
    learn(member);
  }

  /// Sends reports if anything is new, or always with `is_periodic`. Call it after any input.
  Outcome advance(Send send, bool is_periodic = false) {
    const bool has_changed = std::exchange(announced_, log_.size()) != log_.size();
    if (has_changed && !views_.empty()) {
      if (std::vector<MemberId> ids = present_ids(); ids != views_.back())
        views_.push_back(std::move(ids));
      own().quorum = has_quorum() ? Quorum::held : Quorum::lost;
    }
    own().version = version_;
    for (const MemberId id : std::exchange(to_notify_, {})) send_report(entries_.at(id), send);
    if (has_changed || is_periodic) {
      for (auto& [id, entry] : entries_) {
        if (id != self_ && entry.is_present()) send_report(entry, send);
      }
    }
    return decide();
  }

  [[nodiscard]] std::uint64_t version() const { return version_; }
  /// Returns the number of joins and losses since the start.
  [[nodiscard]] std::uint64_t changes() const {
    const auto is_initial = [](const auto& entry) { return entry.first.joined_at == 0; };
    return version_ -
           static_cast<std::uint64_t>(std::count_if(entries_.begin(), entries_.end(), is_initial));
  }

  /// Requires that `id` is known.
  [[nodiscard]] Liveness liveness_of(MemberId id) const { return entries_.at(id).member.liveness; }
  [[nodiscard]] bool is_present(MemberId id) const { return entries_.contains(id) && !is_lost(id); }
  [[nodiscard]] bool is_lost(MemberId id) const {
    return entries_.contains(id) && liveness_of(id) != Liveness::present;
  }

  /// Returns the present members, the oldest first.
  [[nodiscard]] std::vector<Member> present() const {
    std::vector<Member> members;
    for (const auto& [id, entry] : entries_) {
      if (entry.is_present()) members.push_back(entry.member);
    }
    return members;
  }

 private:
  struct Entry {
    Member member;
    /// How many entries of the log this peer has been sent.
    std::size_t sent = 0;
    /// These two come from the peer's last report.
    std::uint64_t version = 0;
    Quorum quorum = Quorum::unknown;

    [[nodiscard]] bool is_present() const { return member.liveness == Liveness::present; }
  };

  Entry& own() { return entries_.at(self_); }

  void learn(const Member& member) {
    const auto [place, is_new] = entries_.try_emplace(member.id, Entry{member});
    Entry& entry = place->second;
    if (!is_new && member.liveness <= entry.member.liveness) return;
    if (is_new) ++version_;
    if (member.liveness != Liveness::present && (is_new || entry.is_present())) {
      ++version_;
      if (!is_new) to_notify_.push_back(member.id);
    }
    entry.member.liveness = member.liveness;
    log_.push_back(member);
  }

  void send_report(Entry& peer, Send send) {
    const std::span<const Member> unsent =
        std::span{log_}.subspan(std::exchange(peer.sent, log_.size()));
    send(peer.member, {self_, version_, own().quorum, {unsent.begin(), unsent.end()}});
  }

  [[nodiscard]] std::vector<MemberId> present_ids() const {
    std::vector<MemberId> ids;
    for (const Member& member : present()) ids.push_back(member.id);
    return ids;
  }

  /// In a tie, the side with the oldest member wins.
  [[nodiscard]] bool has_quorum() const {
    for (const std::vector<MemberId>& view : views_) {
      int lead = 0;
      for (int weight = 3; const MemberId id : view) {
        if (liveness_of(id) != Liveness::dead)
          lead += (is_present(id) ? 1 : -1) * std::exchange(weight, 2);
      }
      if (lead < 0) return false;
    }
    return true;
  }

  Outcome decide() {
    if (agreed_version_ == version_) return Outcome::agreed;
    Quorum worst = Quorum::unknown;
    for (const auto& [id, entry] : entries_) {
      if (!entry.is_present()) continue;
      if (entry.version != version_) return Outcome::pending;
      worst = std::max(worst, entry.quorum);
    }
    if (worst == Quorum::unknown || own().quorum == Quorum::lost) return Outcome::evicted;
    if (worst == Quorum::lost) return Outcome::pending;  // That peer will leave, or learn more.
    agreed_version_ = version_;
    views_.assign(1, present_ids());
    own().quorum = Quorum::held;
    return Outcome::agreed;
  }

  MemberId self_;
  std::map<MemberId, Entry> entries_;
  std::vector<Member> log_;
  std::size_t announced_ = 0;
  std::vector<MemberId> to_notify_;
  std::uint64_t version_ = 0;
  std::uint64_t agreed_version_ = 0;
  /// The views that may have been agreed. A joiner has none until it sees one agreed.
  std::vector<std::vector<MemberId>> views_;
};

}  // namespace ddp::detail
