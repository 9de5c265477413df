#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/cluster/acceptor.hpp"
#include "ddp/world/elastic/enlistment.hpp"
#include "ddp/world/elastic/generation.hpp"
#include "ddp/world/elastic/letter.hpp"
#include "ddp/world/elastic/mesh.hpp"
#include "ddp/world/elastic/roll.hpp"
#include "ddp/world/elastic_context.hpp"

namespace ddp::detail {

struct CrewRules {
  std::int64_t min_ranks = 1;
  /// How long a member may be silent, and how long too few wait for more.
  Seconds patience{};
  /// Whether `launch` has forked the members, and kills any that the others would drop.
  bool is_forked = false;
};

/// This process's part in an elastic job: a thread that runs the `Roll` over the `Mesh`, whatever
/// the program is doing. It alone judges who is alive.
class Crew {
 public:
  /// It takes the enlistment's listener for the mesh. The door and the elastic must outlive it.
  Crew(Enlistment& enlistment, const Door& door, const CrewRules& rules, ElasticContext& elastic)
      : self_{enlistment.self},
        restarts_{enlistment.restarts},
        door_{&door},
        rules_{rules},
        warrant_{&elastic.lease},
        steps_{&elastic.snapshots.front().steps_reached},
        is_unsaved_{&elastic.is_unsaved},
        roll_{self_.id, enlistment.known},
        mesh_{self_.id, std::move(enlistment.mesh_listener), door.credentials.key},
        thread_{start_helper_thread("ddp-crew", [this] { run(); })} {}

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    end(Ending::left_out, "this rank has left");
    thread_.join();
  }

  /// Waits until enough members agree on a list that is new. Empty once there is an ending.
  std::optional<Generation> next_generation() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] {
      return ending_ != Ending::none || (may_run_ && roll_.version() != current_version_);
    });
    if (ending_ != Ending::none) return std::nullopt;
    current_version_ = roll_.version();
    current_ = {static_cast<int>(roll_.changes()), 0, roll_.present(),
                std::make_shared<AbortState>(), describe_changes()};
    for (const Member& member : current_.members) current_.rank += member.id < self_.id ? 1 : 0;
    return current_;
  }

  /// Only the first ending counts. The others hear of it unless it is `left_out`.
  void end(Ending ending, std::string_view reason = {}) {
    const std::lock_guard lock{mutex_};
    settle(ending, reason);
  }

  [[nodiscard]] Ending ending() const {
    const std::lock_guard lock{mutex_};
    return ending_;
  }

  /// It is settled by every ending but `finished`.
  [[nodiscard]] const AbortState& failure() const { return failure_; }

 private:
  /// How long the last letters may take to cross the network.
  static constexpr Seconds delivery_time = std::chrono::milliseconds{500};

  [[nodiscard]] Seconds period() const {
    return std::min<Seconds>(rules_.patience / 8, std::chrono::seconds{1});
  }

  /// No peer drops a member that has paused for less than this.
  [[nodiscard]] Seconds safe_pause() const {
    return std::min<Seconds>(0.7 * rules_.patience, std::chrono::hours{24});
  }

  void run() {
    std::unique_lock lock{mutex_};
    try {
      for (; ending_ == Ending::none; sleep(lock, period() - since_beat_.elapsed())) take_turn();
      if (ending_ != Ending::left_out) spread_ending(lock);
    } catch (const std::exception& error) {
      if (!lock.owns_lock()) lock.lock();
      settle(Ending::failed, concat(name(), " failed: ", error.what()));
    }
  }

  void sleep(std::unique_lock<std::mutex>& lock, Seconds limit) {
    std::vector<pollfd> conditions{wake_.is_set()};
    limit = std::min(limit, mesh_.add_conditions(conditions));
    // A knock that will not be answered must not keep this thread awake.
    if (gate_ && std::exchange(is_door_answered_, false)) gate_->add_conditions(conditions);
    lock.unlock();
    sleep_until_any(conditions, limit);
    wake_.clear();
    lock.lock();
  }

  void take_turn() {
    const Clock::time_point start = Clock::now();
    const Seconds lap = since_turn_.lap(2 * period());
    mesh_.exchange(lap, [&](const Letter& letter) { hear(letter); });
    if (Clock::now() - std::exchange(last_turn_, start) > safe_pause()) mesh_.doubt_all();
    mesh_.find_lost(rules_.patience,
                    [&](MemberId peer, Fate fate) { roll_.lose(peer, fate, rules_.is_forked); });
    if (const AbortState* abort_state = current_.abort_state.get();
        abort_state != nullptr && abort_state->is_settled() && !abort_state->is_regrouping())
      settle(Ending::failed, abort_state->reason());
    if (ending_ != Ending::none) return;

    const bool is_beat_due = since_beat_.elapsed() >= period();
    if (is_beat_due) since_beat_ = {};
    const Roll::Outcome outcome = roll_.advance(
        [&](const Member& peer, const Report& report) { mesh_.send(peer, {report}); }, is_beat_due);
    const auto is_present = [&](MemberId peer) { return roll_.is_present(peer); };
    mesh_.keep_only(is_present);
    act_on(outcome, lap);
    if (outcome != Roll::Outcome::agreed || ending_ != Ending::none ||
        mesh_.is_in_doubt(is_present))
      return;
    warrant_->extend_to(start + std::chrono::duration_cast<Clock::duration>(safe_pause()));
    answer_door();
  }

  void hear(const Letter& letter) {
    if (letter.ending == Ending::none) return roll_.receive(letter.report);
    if (roll_.is_present(letter.report.sender)) settle(letter.ending, letter.reason);
  }

  void act_on(Roll::Outcome outcome, Seconds lap) {
    if (outcome == Roll::Outcome::hopeless) {
      return settle(
          Ending::left_out,
          concat(name(), " stops, since it has been dropped or cut off from the majority"));
    }
    if (current_.abort_state && roll_.version() != current_version_ &&
        !current_.abort_state->is_settled())
      current_.abort_state->settle_as_regrouping(describe_changes());
    may_run_ = false;
    if (outcome != Roll::Outcome::agreed) return;
    const std::int64_t left = std::ssize(roll_.present());
    may_run_ = left >= rules_.min_ranks;
    too_few_for_ = may_run_ ? Seconds{} : too_few_for_ + lap;
    if (may_run_) changed_.notify_all();
    if (too_few_for_ <= rules_.patience) return;
    settle(Ending::failed,
           concat(describe_changes(), "; the job has had only ", left, " of the ", rules_.min_ranks,
                  " ranks that it needs for ", rules_.patience.count(), " s"));
  }

  void answer_door() {
    if (std::exchange(door_version_, roll_.version()) != roll_.version() && !gate_) {
      const std::vector<Member> members = roll_.present();
      const auto is_here = [&](const Member& member) { return member.machine == self_.machine; };
      if (std::find_if(members.begin(), members.end(), is_here)->id == self_.id)
        gate_.emplace(door_->open(), door_->credentials);
    }
    if (!gate_) return;
    is_door_answered_ = true;
    for (Acceptor::Arrival& arrival : gate_->admit()) {
      const bool has_room =
          std::ssize(roll_.present()) < max_members && roll_.version() < max_roll_version;
      const auto intake = static_cast<std::uint32_t>(has_room ? roll_.version() + 1 : 0);
      send_at_once(arrival.socket, bytes_of(Invitation{self_, intake, restarts_, *steps_,
                                                       may_run_ && *is_unsaved_ ? 1 : 0}));
    }
  }

  void settle(Ending ending, std::string_view reason) {
    if (ending_ != Ending::none) return;
    ending_ = ending;
    ending == Ending::left_out ? warrant_->revoke() : warrant_->settle();
    if (ending != Ending::finished) failure_.settle(reason);
    if (current_.abort_state) {
      ending == Ending::finished
          ? current_.abort_state->settle_as_regrouping("the job has finished")
          : current_.abort_state->settle(reason);
    }
    changed_.notify_all();
    wake_.set();
  }

  /// All pass it on, so that nobody takes their leaving for a death.
  void spread_ending(std::unique_lock<std::mutex>& lock) {
    gate_.reset();
    const Letter letter{{self_.id}, ending_, ending_ == Ending::failed ? failure_.reason() : ""};
    for (const Member& member : roll_.present()) {
      if (member.id != self_.id) mesh_.send(member, letter);
    }
    const auto is_present = [&](MemberId peer) { return roll_.is_present(peer); };
    for (const Stopwatch watch; watch.elapsed() < delivery_time && mesh_.is_delivering(is_present);
         sleep(lock, std::chrono::milliseconds{1}))
      mesh_.exchange({}, [](const Letter& /*letter*/) {});
  }

  [[nodiscard]] std::string name() const {
    return current_.members.empty() ? "a new rank" : current_.topology().describe(current_.rank);
  }

  /// Since the current generation, in its numbers.
  [[nodiscard]] std::string describe_changes() const {
    constexpr int most_named = 8;
    if (current_.members.empty()) return {};
    const Topology topology = current_.topology();
    std::string text;
    int lost = 0;
    for (int rank = 0; const Member& member : current_.members) {
      const Fate fate = roll_.fate_of(member.id);
      if (fate != Fate::present && ++lost <= most_named)
        text +=
            concat(", ", topology.describe(rank), fate == Fate::dead ? " died" : " fell silent");
      ++rank;
    }
    if (lost > most_named) text += concat(", ", lost - most_named, " more were lost");
    const std::int64_t joined = std::ssize(roll_.present()) + lost - std::ssize(current_.members);
    if (joined > 0) text += concat(", ", joined, joined == 1 ? " rank" : " ranks", " joined");
    return text.empty() ? "a rank came and went" : text.substr(2);
  }

  Member self_;
  int restarts_;
  const Door* door_;
  CrewRules rules_;
  MembershipLease* warrant_;
  const std::atomic<std::int64_t>* steps_;
  const std::atomic<bool>* is_unsaved_;
  Event wake_;
  AbortState failure_;

  mutable std::mutex mutex_;  // The thread holds it except while it sleeps.
  std::condition_variable changed_;
  Roll roll_;
  Mesh mesh_;
  std::optional<Acceptor> gate_;
  std::uint64_t door_version_ = 0;
  bool is_door_answered_ = false;  // In the last turn.
  Generation current_;
  std::uint64_t current_version_ = 0;
  bool may_run_ = false;
  Ending ending_ = Ending::none;
  Seconds too_few_for_{};
  LapTimer since_turn_;
  Clock::time_point last_turn_ = Clock::now();
  Stopwatch since_beat_;
  std::thread thread_;
};

}  // namespace ddp::detail
