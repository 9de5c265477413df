/// The membership protocol, with no sockets and no clock.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/world/elastic/member.hpp"

namespace ddp::detail {

/// Whether a member may go on with those that it holds to be present.
enum class Standing : std::uint32_t { newcomer, quorate, outvoted };  // NOLINT(*-enum-size)

/// The only message. Those from one member to another arrive in order, or not at all from some
/// point on.
struct Report {
  MemberId sender{};
  std::uint64_t version = 0;
  Standing standing = Standing::newcomer;
  /// What the sender has learned since its last report to this receiver.
  std::vector<Member> changes{};
};

/// One member's list of who has come and who has gone, and its part in agreeing on that.
///
/// Knowledge only grows, and each member passes on all that it learns. The version counts arrivals
/// and losses. So a peer that reports this member's version has this member's list, and when all
/// who are present have, the list is agreed.
///
/// No two groups may go on apart. Any list that a member has announced may have been agreed without
/// its hearing of it, so it needs a majority of each, back to the last that it saw agreed. The dead
/// do not count: a member that drops another says so to that one first, and so a link which ends
/// without that word was to a process that took part in no other group.
class Roll {
 public:
  enum class Outcome : std::uint8_t { open, agreed, hopeless };
  using Send = FunctionRef<void(const Member& receiver, const Report&)>;

  /// Founders know each other. A newcomer knows itself, and a member who is older.
  Roll(MemberId self, std::span<const Member> known) : self_{self} {
    for (const Member& member : known) learn(member);
    if (self.intake > 0) return;
    electorates_.push_back(present_ids());
    for (auto& [id, entry] : entries_) entry.told = log_.size();
  }

  void receive(const Report& report) {
    if (report.sender == self_ || is_lost(report.sender)) return;
    const auto drops_this_one = [&](const Member& member) {
      return member.id == self_ && member.fate != Fate::present;
    };
    if (std::any_of(report.changes.begin(), report.changes.end(), drops_this_one))
      return lose(report.sender, Fate::silent);
    for (const Member& member : report.changes) learn(member);
    if (const auto sender = entries_.find(report.sender); sender != entries_.end()) {
      sender->second.version = report.version;
      sender->second.standing = report.standing;
    }
  }

  /// `Fate::dead` says that the peer's process has ended, and that its link has given all it had.
  /// A peer that has never reported may have gone on without this member, unless `is_sole_group`
  /// rules that out.
  void lose(MemberId peer, Fate fate, bool is_sole_group = false) {
    if (peer == self_ || !is_present(peer)) return;
    const Entry& entry = entries_.at(peer);
    Member member = entry.member;
    member.fate = entry.version > 0 || is_sole_group ? fate : Fate::silent;
    learn(member);
  }

  /// Tells the others what is new, or with `is_routine` in any case. Call it after any input.
  Outcome advance(Send send, bool is_routine = false) {
    const bool has_news = std::exchange(announced_, log_.size()) != log_.size();
    if (has_news && !electorates_.empty()) {
      if (std::vector<MemberId> ids = present_ids(); ids != electorates_.back())
        electorates_.push_back(std::move(ids));
      own().standing = has_quorum() ? Standing::quorate : Standing::outvoted;
    }
    own().version = version_;
    for (const MemberId id : std::exchange(to_dismiss_, {})) tell(entries_.at(id), send);
    if (has_news || is_routine) {
      for (auto& [id, entry] : entries_) {
        if (id != self_ && entry.is_present()) tell(entry, send);
      }
    }
    return conclude();
  }

  [[nodiscard]] std::uint64_t version() const { return version_; }
  /// The arrivals and losses since the start.
  [[nodiscard]] std::uint64_t changes() const {
    const auto is_founder = [](const auto& entry) { return entry.first.intake == 0; };
    return version_ -
           static_cast<std::uint64_t>(std::count_if(entries_.begin(), entries_.end(), is_founder));
  }

  /// Requires that it is known.
  [[nodiscard]] Fate fate_of(MemberId id) const { return entries_.at(id).member.fate; }
  [[nodiscard]] bool is_present(MemberId id) const { return entries_.contains(id) && !is_lost(id); }
  [[nodiscard]] bool is_lost(MemberId id) const {
    return entries_.contains(id) && fate_of(id) != Fate::present;
  }

  /// The eldest first.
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
    /// How much of the log it has been sent.
    std::size_t told = 0;
    /// Those of its last report.
    std::uint64_t version = 0;
    Standing standing = Standing::newcomer;

    [[nodiscard]] bool is_present() const { return member.fate == Fate::present; }
  };

  Entry& own() { return entries_.at(self_); }

  void learn(const Member& member) {
    const auto [place, is_new] = entries_.try_emplace(member.id, Entry{member});
    Entry& entry = place->second;
    if (!is_new && member.fate <= entry.member.fate) return;
    if (is_new) ++version_;
    if (member.fate != Fate::present && (is_new || entry.is_present())) {
      ++version_;
      if (!is_new) to_dismiss_.push_back(member.id);
    }
    entry.member.fate = member.fate;
    log_.push_back(member);
  }

  void tell(Entry& peer, Send send) {
    const std::span<const Member> news =
        std::span{log_}.subspan(std::exchange(peer.told, log_.size()));
    send(peer.member, {self_, version_, own().standing, {news.begin(), news.end()}});
  }

  [[nodiscard]] std::vector<MemberId> present_ids() const {
    std::vector<MemberId> ids;
    for (const Member& member : present()) ids.push_back(member.id);
    return ids;
  }

  /// In a tie, the eldest decides.
  [[nodiscard]] bool has_quorum() const {
    for (const std::vector<MemberId>& electorate : electorates_) {
      int lead = 0;
      for (int weight = 3; const MemberId id : electorate) {
        if (fate_of(id) != Fate::dead) lead += (is_present(id) ? 1 : -1) * std::exchange(weight, 2);
      }
      if (lead < 0) return false;
    }
    return true;
  }

  Outcome conclude() {
    if (agreed_version_ == version_) return Outcome::agreed;
    Standing worst = Standing::newcomer;
    for (const auto& [id, entry] : entries_) {
      if (!entry.is_present()) continue;
      if (entry.version != version_) return Outcome::open;
      worst = std::max(worst, entry.standing);
    }
    if (worst == Standing::newcomer || own().standing == Standing::outvoted)
      return Outcome::hopeless;
    if (worst == Standing::outvoted) return Outcome::open;  // That one will leave, or learn more.
    agreed_version_ = version_;
    electorates_.assign(1, present_ids());
    own().standing = Standing::quorate;
    return Outcome::agreed;
  }

  MemberId self_;
  std::map<MemberId, Entry> entries_;
  std::vector<Member> log_;
  std::size_t announced_ = 0;
  std::vector<MemberId> to_dismiss_;
  std::uint64_t version_ = 0;
  std::uint64_t agreed_version_ = 0;
  /// None until a newcomer has seen a list agreed.
  std::vector<std::vector<MemberId>> electorates_;
};

}  // namespace ddp::detail
