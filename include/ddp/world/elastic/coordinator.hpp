#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/world/elastic/membership_message.hpp"
#include "ddp/world/elastic/membership_rules.hpp"
#include "ddp/world/elastic/view.hpp"

namespace ddp::detail {

/// Paxos's proposer for one view and one ballot. It makes the waves, counts their echoes, and
/// decides on the next view.
///
/// A quorum is a majority of the view, or half of it with the oldest member. The dead are left out
/// of that count, so two quorums need not overlap. Three rules make up for that:
/// - A phase ends only when each member has answered in it, or was dead or silent before it began.
/// - To pass over a member that may be running, the quorum must have followed this ballot for a
///   whole timeout. That member's lease has then expired, whoever granted it.
/// - A death counts only if some member answers a later wave while it holds a lease. No phase had
///   passed over that member by then, so it knows of any change that the dead have helped to agree.
class Coordinator {
 public:
  /// Members that do not answer are silent from `silent_at` on.
  Coordinator(std::shared_ptr<const View> view, const Ballot& ballot, const MembershipRules& rules,
              Seconds silent_at)
      : view_{std::move(view)},
        ballot_{ballot},
        rules_{rules},
        peers_(view_->members.size(), Peer{.silent_at = silent_at}),
        random_{ballot.coordinator.nonce + ballot.round} {}

  [[nodiscard]] Seconds next_wave_at() const {
    if (is_urgent_) return distant_past;
    return last_wave_ + (quorum_wave_ == last_wave_ ? rules_.period() : rules_.period() / 4);
  }

  /// Returns a wave whose route has all members that are not known to be dead.
  Wave start_wave(Seconds now) {
    const std::vector<int> ranks = plan_route();
    last_wave_ = std::max<Seconds>(now, last_wave_ + std::chrono::microseconds{1});
    phase_start_ = std::min(phase_start_, last_wave_);
    is_urgent_ = false;
    Wave wave{last_wave_, last_wave_for_leases(), {}, is_proposing_ ? change_ : nullptr};
    wave.route.reserve(ranks.size());
    for (const int rank : ranks)
      wave.route.push_back({rank, at(rank).is_dropped ? distant_past : at(rank).answered});
    return wave;
  }

  void count(const Echo& echo, Seconds now) {
    for (const int rank : echo.answered) count_answer(at(rank), echo.wave, now);
    for (const int rank : echo.dead) {
      Peer& peer = at(rank);
      if (std::exchange(peer.liveness, Liveness::dead) == Liveness::dead) continue;
      peer.died_after = last_wave_;
      peer.settled_at = now + rules_.timeout;
      restart_phase();
    }
    if (echo.has_lease) witnessed_wave_ = std::max(witnessed_wave_, echo.wave);
    for (const Member& joiner : echo.joiners) {
      if (!view_->contains(joiner.id)) joiners_.emplace(joiner.id, joiner);
    }
    if (!echo.accepted || is_proposing_ || (change_ && echo.accepted_in < accepted_in_)) return;
    accepted_in_ = echo.accepted_in;
    choose(echo.accepted, now);
  }

  /// Marks the members that have timed out, and returns the rank of one of them.
  std::optional<int> find_silent(Seconds now) {
    std::optional<int> found;
    for (int rank = view_->size() - 1; rank >= 0; --rank) {
      Peer& peer = at(rank);
      if (peer.liveness != Liveness::present || now <= peer.silent_at) continue;
      peer.liveness = Liveness::silent;
      found = rank;
      restart_phase();
    }
    return found;
  }

  /// Call it after each `count`. Returns the change to the view once that is agreed.
  std::shared_ptr<const ViewChange> decide(bool is_changing, Seconds now) {
    quorum_wave_ = last_wave_of_quorum(*view_);
    if (is_changing && !std::exchange(is_changing_, true)) restart_phase();
    const auto is_awaited = [&](const Peer& peer) {
      return peer.liveness == Liveness::present && peer.answered < phase_start_;
    };
    if (!is_changing_ || phase_start_ == distant_future ||
        std::any_of(peers_.begin(), peers_.end(), is_awaited))
      return nullptr;

    if (!has_quorum_for_phase()) {
      is_outvoted_ = quorum_wave_ < phase_start_ && !has_silent();
      phase_start_ = distant_future;
      return nullptr;
    }
    if (std::exchange(is_proposing_, true)) return change_;
    if (!change_) choose(make_change(), now);
    restart_phase();
    return nullptr;
  }

  /// Returns whether deaths have left no quorum, at a time when the dead may have agreed on a new
  /// view without this member. It must then stop.
  [[nodiscard]] bool is_outvoted() const { return is_outvoted_; }

  /// The time in which this process was stopped does not count against the others.
  void allow_for(Seconds pause) {
    for (Peer& peer : peers_) peer.silent_at += pause;
  }

 private:
  struct Peer {
    Liveness liveness = Liveness::present;
    bool is_dropped = false;
    Seconds answered = distant_past;
    Seconds silent_at{};
    /// By this time it has followed this ballot, or has been dead, for a timeout.
    Seconds settled_at = distant_future;
    /// The last wave that started before its death was known.
    Seconds died_after = distant_future;

    [[nodiscard]] Seconds vote() const {
      return liveness == Liveness::present ? answered : distant_past;
    }
  };

  Peer& at(int rank) { return peers_[static_cast<std::size_t>(rank)]; }

  void count_answer(Peer& peer, Seconds wave, Seconds now) {
    if (peer.liveness == Liveness::dead) return;
    if (peer.answered == distant_past) {
      peer.settled_at = now + rules_.timeout;
      is_urgent_ = true;  // The member may be waiting for its first lease.
    }
    peer.answered = std::max(peer.answered, wave);
    peer.silent_at = std::max(peer.silent_at, wave + rules_.timeout);
    if (now <= peer.silent_at) peer.liveness = Liveness::present;
  }

  /// Only the answers to the next wave and to later ones will count.
  void restart_phase() {
    phase_start_ = distant_future;
    is_urgent_ = true;
  }

  [[nodiscard]] bool counts_as_dead(const Peer& peer) const {
    return peer.liveness == Liveness::dead &&
           (!rules_.has_partitions || witnessed_wave_ > peer.died_after);
  }

  [[nodiscard]] bool has_silent() const {
    return std::any_of(peers_.begin(), peers_.end(),
                       [](const Peer& peer) { return peer.liveness == Liveness::silent; });
  }

  /// Given the last wave that each voter has answered, the oldest voter's first, returns the last
  /// wave since whose start a quorum has answered.
  static Seconds quorum_of(std::vector<Seconds> votes) {
    if (votes.empty()) return distant_past;
    if (votes.size() % 2 == 0) votes.push_back(votes.front());  // The oldest member breaks a tie.
    const auto median = votes.begin() + std::ssize(votes) / 2;
    std::nth_element(votes.begin(), median, votes.end());
    return *median;
  }

  /// `view` is the current view or the next, whose joiners have not answered.
  Seconds last_wave_of_quorum(const View& view) {
    std::vector<Seconds> votes;
    for (int index = 0; index < view.size(); ++index) {
      const int rank = &view == view_.get() ? index : view_->rank_of(view.at(index).id);
      if (rank < 0 || !counts_as_dead(at(rank)))
        votes.push_back(rank < 0 ? distant_past : at(rank).vote());
    }
    return quorum_of(std::move(votes));
  }

  [[nodiscard]] bool is_inherited() const { return change_ && change_->origin != ballot_; }

  /// An earlier ballot's change may have been agreed already, and the next view may be dropping
  /// members. So a lease then needs a quorum of both views.
  Seconds last_wave_for_leases() {
    if (!is_inherited()) return quorum_wave_;
    return std::min(quorum_wave_, last_wave_of_quorum(*change_->apply_to(*view_)));
  }

  [[nodiscard]] bool has_quorum_for_phase() const {
    const bool drops_the_living = std::any_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
      return peer.is_dropped && peer.liveness != Liveness::dead;
    });
    if (!drops_the_living && !has_silent()) return quorum_wave_ >= phase_start_;
    if (drops_the_living && is_inherited() && phase_start_ < chosen_at_ + rules_.timeout)
      return false;
    std::vector<Seconds> votes;
    for (const Peer& peer : peers_) {
      const bool is_settled = peer.settled_at <= phase_start_;
      if (!is_settled || !counts_as_dead(peer))
        votes.push_back(is_settled ? peer.vote() : distant_past);
    }
    return quorum_of(std::move(votes)) >= phase_start_;
  }

  /// The members that the change drops get no more leases.
  void choose(std::shared_ptr<const ViewChange> change, Seconds now) {
    if (change_ && change_->origin == change->origin) return;
    change_ = std::move(change);
    chosen_at_ = now;
    for (Peer& peer : peers_) peer.is_dropped = false;
    for (const LostMember& loss : change_->lost) at(loss.rank).is_dropped = true;
  }

  std::shared_ptr<const ViewChange> make_change() {
    ViewChange change{ballot_};
    for (int rank = 0; rank < view_->size(); ++rank) {
      if (at(rank).liveness != Liveness::present) change.lost.push_back({rank, at(rank).liveness});
    }
    const std::int64_t room = max_members - view_->size() + std::ssize(change.lost);
    for (const auto& [id, joiner] : joiners_) {
      if (std::ssize(change.joined) < room) change.joined.push_back(joiner);
    }
    return std::make_shared<const ViewChange>(std::move(change));
  }

  /// Returns the tree of the next wave in breadth-first order. Members keep the places of their
  /// ranks, and so their connections, except as needed to route around those that do not answer.
  std::vector<int> plan_route() {
    std::vector<int> ranks(peers_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::swap(ranks.front(), ranks[static_cast<std::size_t>(view_->rank_of(ballot_.coordinator))]);
    for (std::size_t place = ranks.size() - 1; place > 0; --place) {
      if (at(ranks[place]).liveness != Liveness::dead) continue;
      ranks[place] = ranks.back();
      ranks.pop_back();
    }

    const auto fan_out = static_cast<std::size_t>(rules_.fan_out);
    const std::size_t relays = (ranks.size() + fan_out - 2) / fan_out;
    const auto is_late = [&](std::size_t place) { return at(ranks[place]).answered < last_wave_; };
    for (std::size_t place = 1, spare = ranks.size() - 1; place < relays; ++place) {
      if (!is_late(place)) continue;
      while (spare > place && is_late(spare)) --spare;
      // Without a spare, a random member is a better guess than a neighbour of the late one.
      const std::size_t other =
          spare > place ? spare : place + next_random() % (ranks.size() - place);
      std::swap(ranks[place], ranks[other]);
    }
    return ranks;
  }

  /// This is Knuth's linear congruential generator.
  std::size_t next_random() {
    random_ = random_ * 6364136223846793005U + 1442695040888963407U;
    return random_ >> 33U;
  }

  std::shared_ptr<const View> view_;
  Ballot ballot_;
  MembershipRules rules_;
  std::vector<Peer> peers_;
  std::uint64_t random_;

  Seconds last_wave_ = distant_past;
  Seconds quorum_wave_ = distant_past;
  /// The last wave that reached a member with a lease.
  Seconds witnessed_wave_ = distant_past;
  /// The first wave of the current phase.
  Seconds phase_start_ = distant_future;
  bool is_urgent_ = true;
  bool is_changing_ = false;
  bool is_outvoted_ = false;

  std::map<MemberId, Member> joiners_;
  /// This is the change that the members have accepted in the highest ballot, or else a new one.
  std::shared_ptr<const ViewChange> change_;
  Ballot accepted_in_;
  Seconds chosen_at_{};
  bool is_proposing_ = false;
};

}  // namespace ddp::detail
