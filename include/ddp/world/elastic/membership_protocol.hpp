#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/world/elastic/coordinator.hpp"
#include "ddp/world/elastic/exit_broadcast.hpp"
#include "ddp/world/elastic/membership_message.hpp"
#include "ddp/world/elastic/membership_rules.hpp"
#include "ddp/world/elastic/view.hpp"
#include "ddp/world/elastic/wave_relay.hpp"

namespace ddp::detail {

/// One member's part in agreeing on who belongs to the job. It is a state machine with no sockets
/// and no clock. Each `now` must be read after the event that it comes with.
///
/// The members of each view choose the next by one instance of Paxos (Lamport, "Paxos Made Simple",
/// 2001), in which this class is the acceptor and the learner. The `Coordinator` sends its requests
/// down a tree as waves, and the answers come back merged as echoes. The same waves are the
/// heartbeats, and carry the leases. A member that misses them stands for coordinator.
class MembershipProtocol {
 public:
  using Message = MembershipMessage;

  struct Envelope {
    /// It has only an id if the message answers one who is no member.
    Member receiver;
    Message message;
  };

  /// `view` is the initial view, or for a joiner view 0.
  MembershipProtocol(const Member& self, std::shared_ptr<const View> view,
                     const MembershipRules& rules, Seconds now)
      : self_{self},
        rules_{rules},
        view_{std::move(view)},
        rank_{view_->rank_of(self.id)},
        now_{now},
        renewed_at_{now} {
    if (is_joining()) return;
    follow({0, view_->at(0).id});
    // The parent may die before it has connected, so a member that gets no wave connects to it.
    if (rank_ > 0) relay_.report_to((rank_ - 1) / rules.fan_out, now + first_wave_time);
  }

  void receive(const Message& message, Seconds now) {
    set_time(now);
    const Message::Header& header = message.header;
    if (header.sender == self_.id || exit_ == MemberExit::evicted) return;
    if (header.kind == Kind::exit) return on_exit(message);
    if (header.kind == Kind::fetch) return on_fetch(message);
    if (exit_ != MemberExit::none) return;
    if (header.view < view_->number) return reply(header.sender, make(Kind::status));
    if (header.view > view_->number) catch_up(message);
    if (header.view == view_->number && !is_joining()) on_message_of_view(message);
  }

  /// Call it when `peer` has refused a connection, which proves that its process has ended.
  void on_death(MemberId peer, Seconds now) {
    set_time(now);
    joiners_.erase(peer);
    const int rank = view_->rank_of(peer);
    if (rank < 0 || rank == rank_) return;
    if (broadcast_) broadcast_->on_answer(rank, /*forwards=*/false);
    if (exit_ != MemberExit::none) return;
    if (is_joining()) return evict();
    request_change({rank, Liveness::dead});
    relay_.on_death(rank);
    if (peer == promised_.coordinator) take_over_at_ = std::min(take_over_at_, own_turn());
    if (rank == relay_.parent()) report_to_coordinator();
  }

  /// Makes sure that another view follows this one, even if it has the same members.
  void request_change(LostMember cause = {}) {
    if (cause_.liveness == Liveness::present) cause_ = cause;
    if (!std::exchange(is_changing_, true)) relay_.add({});
  }

  /// All members learn the highest number that any of them was given.
  void raise_min_ranks(std::int64_t ranks) {
    if (ranks > std::exchange(min_ranks_, std::max(min_ranks_, ranks))) relay_.add({});
  }

  /// Tells all members whether a regrouping would lose a sharded state that is not saved. Spares
  /// run no trainer, and so cannot know. One member at a time may call it.
  void set_unsaved(bool is_now) {
    raise_unsaved_epoch(unsaved_epoch_ + (is_now != is_unsaved() ? 1 : 0));
  }
  [[nodiscard]] bool is_unsaved() const { return unsaved_epoch_ % 2 != 0; }

  /// Only the first call counts. The other members end too, unless `exit` is `evicted`.
  void end(MemberExit exit, std::string_view reason, Seconds now) {
    set_time(now);
    if (exit_ != MemberExit::none) return;
    exit_ = exit;
    reason_ = reason;
    if (exit == MemberExit::evicted) return;
    broadcast_.emplace(rank_, view_->size(), rules_.fan_out, now_);
    for (const auto& [id, joiner] : joiners_) outbox_.push_back({joiner, make(Kind::exit)});
  }

  /// Call it after any input, and at `next_deadline`. Returns the messages to send.
  std::vector<Envelope> advance(Seconds now) {
    set_time(now);
    if (exit_ == MemberExit::none) is_joining() ? ask_to_join() : act_as_member();
    if (broadcast_) {
      for (const int rank : broadcast_->advance(now)) send(rank, make(Kind::exit));
    }
    return std::exchange(outbox_, {});
  }

  [[nodiscard]] Seconds next_deadline() const {
    if (broadcast_) return broadcast_->next_deadline();
    if (is_joining()) return asked_at_ + rules_.period();
    const Seconds next = std::min({now_ + rules_.period(), take_over_at_, relay_.next_report_at()});
    if (!coordinator_ || relay_.has_report()) return next;
    return std::min(next, coordinator_->next_wave_at());
  }

  [[nodiscard]] const std::shared_ptr<const View>& view() const { return view_; }
  /// Returns the views that this member has entered since the last call.
  std::vector<std::shared_ptr<const View>> take_new_views() { return std::exchange(entered_, {}); }
  /// Returns whether this view is certain to be replaced, if the job goes on.
  [[nodiscard]] bool is_changing() const { return is_changing_; }
  [[nodiscard]] LostMember cause_of_change() const { return cause_; }
  [[nodiscard]] std::int64_t min_ranks() const { return min_ranks_; }
  /// Until this time, no view without this member can be agreed while it lives.
  [[nodiscard]] Seconds lease_end() const { return relay_.lease_end(); }
  [[nodiscard]] MemberExit exit() const { return exit_; }
  [[nodiscard]] const std::string& exit_reason() const { return reason_; }
  /// Returns whether the member has ended, and owes the others nothing more.
  [[nodiscard]] bool has_left() const {
    return exit_ != MemberExit::none && (!broadcast_ || broadcast_->is_done(now_));
  }

 private:
  using Kind = Message::Kind;

  static constexpr Seconds first_wave_time = std::chrono::milliseconds{250};
  /// After a death, this time separates the turns of `MembershipRules::turn_of`.
  static constexpr Seconds turn_time = std::chrono::milliseconds{3};

  [[nodiscard]] bool is_joining() const { return rank_ < 0; }
  [[nodiscard]] int turn() const { return MembershipRules::turn_of(rank_, view_->size()); }
  [[nodiscard]] Seconds own_turn() const { return now_ + turn() * turn_time; }

  [[nodiscard]] Message make(Kind kind) const {
    const bool is_exit = kind == Kind::exit;
    return {
        .header = {kind, is_exit ? exit_ : MemberExit::none, self_.id, view_->number, view_->origin,
                   promised_, min_ranks_, unsaved_epoch_, is_changing_ ? 1 : 0, cause_},
        .reason = is_exit ? reason_ : std::string{}};
  }

  void send(int rank, Message message) { outbox_.push_back({view_->at(rank), std::move(message)}); }

  void reply(MemberId peer, Message message) {
    const int rank = view_->rank_of(peer);
    outbox_.push_back({rank < 0 ? Member{peer} : view_->at(rank), std::move(message)});
  }

  void raise_unsaved_epoch(std::int64_t epoch) {
    if (epoch > std::exchange(unsaved_epoch_, std::max(unsaved_epoch_, epoch))) relay_.add({});
  }

  void evict() { end(MemberExit::evicted, {}, now_); }

  /// A pause of this process postpones its timeouts, but not the end of its lease.
  void set_time(Seconds now) {
    const Seconds pause = now - std::exchange(now_, now) - 2 * rules_.period();
    if (pause <= Seconds::zero()) return;
    for (Seconds* time : {&take_over_at_, &heard_at_, &renewed_at_}) *time += pause;
    if (coordinator_) coordinator_->allow_for(pause);
  }

  void on_exit(const Message& message) {
    const Message::Header& header = message.header;
    const int rank = view_->rank_of(header.sender);
    if (rank < 0 && header.view <= view_->number) return;  // The sender has been dropped.
    end(header.exit, message.reason, now_);
    const bool is_news =
        rank >= 0 && broadcast_ && broadcast_->on_answer(rank, header.view == view_->number);
    if (is_news) send(rank, make(Kind::exit));
  }

  void on_fetch(const Message& message) {
    const MemberId sender = message.header.sender;
    if (is_joining()) return;
    if (view_->contains(sender) || message.echo.joiners.empty()) {
      Message answer = make(Kind::view);
      if (view_->contains(sender)) answer.list = view_;
      return reply(sender, std::move(answer));
    }
    if (broadcast_) return reply(sender, make(Kind::exit));
    if (view_->size() >= max_members) return;
    reply(sender, make(Kind::status));
    if (joiners_.emplace(sender, message.echo.joiners.front()).second) announce_joiners();
  }

  void announce_joiners() {
    Echo news;
    for (const auto& [id, joiner] : joiners_) news.joiners.push_back(joiner);
    if (news.joiners.empty()) return;
    request_change();
    relay_.add(news);
  }

  /// A member of a later view proves that the view was agreed. Most members have accepted the
  /// change that leads to it, and the others ask for the whole list.
  void catch_up(const Message& message) {
    const Message::Header& header = message.header;
    if (accepted_ && header.view == view_->number + 1 && header.view_origin == accepted_->origin)
      return enter(accepted_->apply_to(*view_));
    if (header.kind == Kind::view) {
      if (!message.list) return evict();
      enter(message.list);
      if (const std::unique_ptr<Message> wave = std::move(early_wave_);
          wave && wave->header.view == view_->number)
        on_message_of_view(*wave);
    } else if (is_joining() && header.kind == Kind::status) {
      renewed_at_ = now_;
    } else {
      if (header.kind == Kind::wave) early_wave_ = std::make_unique<Message>(message);
      reply(header.sender, make(Kind::fetch));
    }
  }

  void enter(std::shared_ptr<const View> view) {
    if (!view->contains(self_.id)) return evict();
    renewed_at_ = std::max(renewed_at_, now_);
    view_ = entered_.emplace_back(std::move(view));
    rank_ = view_->rank_of(self_.id);
    accepted_.reset();
    is_changing_ = false;
    cause_ = {};
    elections_ = 0;
    relay_.forget_view();
    follow(promised_);
    std::erase_if(joiners_, [&](const auto& entry) {
      return view_->contains(entry.first) || view_->size() >= max_members;
    });
    announce_joiners();
  }

  /// Promises to answer no lower ballot.
  void follow(Ballot ballot) {
    if (now_ - std::exchange(followed_at_, now_) > 2 * rules_.timeout) elections_ = 0;
    if (ballot.round > std::exchange(promised_, ballot).round) ++elections_;
    relay_.forget_ballot();
    coordinator_.reset();
    if (ballot.coordinator == self_.id) {
      // The others may have fallen silent along with the previous coordinator.
      const Seconds since = std::max(heard_at_, now_ - rules_.timeout / 2);
      coordinator_ = std::make_unique<Coordinator>(view_, ballot, rules_, since + rules_.timeout);
    }
    postpone_standing();
    report_to_coordinator();
  }

  /// Two groups that reach a third but not each other would depose each other for ever. So after
  /// several elections in a row, the winner gets enough time to drop the group that it cannot
  /// reach.
  void postpone_standing() {
    const double timeouts = (elections_ < 3 ? 0.25 : 1.375) + turn() / 32.0;
    take_over_at_ = coordinator_ ? distant_future : now_ + timeouts * rules_.timeout;
  }

  /// A member without a parent turns to the coordinator, and so finds out whether that has died.
  /// It waits for its turn, because a new wave usually comes first.
  void report_to_coordinator() {
    const int rank = view_->rank_of(promised_.coordinator);
    if (rank < 0) take_over_at_ = own_turn();
    relay_.report_to(rank, coordinator_ ? now_ : own_turn());
  }

  void on_message_of_view(const Message& message) {
    const Message::Header& header = message.header;
    const int sender = view_->rank_of(header.sender);
    if (sender < 0 || exit_ != MemberExit::none) return;
    message.check_ranks(view_->size());
    raise_min_ranks(header.min_ranks);
    raise_unsaved_epoch(header.unsaved_epoch);
    if (header.is_changing != 0) request_change(header.cause);
    if (header.ballot < promised_) return send(sender, make(Kind::status));
    if (promised_ < header.ballot) {
      const int parent = relay_.parent();
      follow(header.ballot);
      if (header.kind != Kind::wave && parent >= 0 && parent != rank_ && parent != sender)
        send(parent, make(Kind::status));
    }
    if (header.kind == Kind::wave && !coordinator_) on_wave(message.wave, sender);
    if (header.kind == Kind::echo && !relay_.merge(message.echo, sender)) report(message.echo);
  }

  void on_wave(const Wave& wave, int parent) {
    if (!relay_.is_new(wave)) return;
    heard_at_ = now_;
    postpone_standing();
    if (wave.proposal) {
      accepted_ = wave.proposal;
      accepted_in_ = promised_;
    }
    const Echo unsent = relay_.take_report();
    relay_.renew_lease(wave);
    renewed_at_ = std::max(renewed_at_, lease_end() - rules_.timeout + 2 * rules_.period());
    for (Wave& part : relay_.forward(wave, parent, now_)) {
      Message message = make(Kind::wave);
      message.wave = std::move(part);
      const auto child = static_cast<int>(message.wave.route.front().rank);
      send(child, std::move(message));
    }
    relay_.add({wave.start,
                {rank_},
                now_ < lease_end(),
                wave.proposal ? nullptr : accepted_,
                accepted_in_});
    announce_joiners();
    unsent.answered.empty() ? relay_.add(unsent) : report(unsent);
  }

  void report(Echo echo) {
    if (coordinator_) return coordinator_->count(echo, now_);
    if (relay_.parent() < 0) return;
    Message message = make(Kind::echo);
    message.echo = std::move(echo);
    send(relay_.parent(), std::move(message));
  }

  void ask_to_join() {
    if (now_ - renewed_at_ > rules_.timeout) return evict();
    if (now_ < asked_at_ + rules_.period()) return;
    asked_at_ = now_;
    Message request = make(Kind::fetch);
    request.echo.joiners = {self_};
    send(0, std::move(request));
  }

  void act_as_member() {
    if (now_ - renewed_at_ > 2 * rules_.timeout) return evict();
    if (now_ - renewed_at_ > rules_.timeout) request_change();
    if (now_ >= take_over_at_) follow({promised_.round + 1, self_.id});
    const bool is_report_due = now_ >= relay_.next_report_at();
    if (is_report_due) report(relay_.take_report());
    if (!coordinator_ || relay_.has_report()) return;
    if (is_report_due || now_ >= coordinator_->next_wave_at()) coordinate();
  }

  void coordinate() {
    if (const std::optional<int> silent = coordinator_->find_silent(now_))
      request_change({*silent, Liveness::silent});
    if (const auto change = coordinator_->decide(is_changing_, now_))
      return enter(change->apply_to(*view_));
    if (coordinator_->is_outvoted()) return evict();
    if (now_ >= coordinator_->next_wave_at()) on_wave(coordinator_->start_wave(now_), rank_);
  }

  Member self_;
  MembershipRules rules_;
  std::shared_ptr<const View> view_;
  int rank_;
  std::vector<std::shared_ptr<const View>> entered_;
  bool is_changing_ = false;
  LostMember cause_;
  std::int64_t min_ranks_ = 0;
  std::int64_t unsaved_epoch_ = 0;

  Ballot promised_;
  int elections_ = 0;
  std::shared_ptr<const ViewChange> accepted_;
  Ballot accepted_in_;
  WaveRelay relay_{rules_};
  std::unique_ptr<Coordinator> coordinator_;
  /// This wave waits for the list of its view.
  std::unique_ptr<Message> early_wave_;
  /// The processes that have asked this member to let them join.
  std::map<MemberId, Member> joiners_;

  Seconds now_;
  /// About when the last lease or view came, or for a joiner when its contact last answered.
  Seconds renewed_at_;
  Seconds heard_at_ = now_;
  Seconds followed_at_ = now_;
  Seconds take_over_at_ = distant_future;
  Seconds asked_at_ = distant_past;

  MemberExit exit_ = MemberExit::none;
  std::string reason_;
  std::optional<ExitBroadcast> broadcast_;
  std::vector<Envelope> outbox_;
};

}  // namespace ddp::detail
