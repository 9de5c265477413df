#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/snapshot_adoption.hpp"
#include "ddp/checkpoint/snapshot_history.hpp"
#include "ddp/checkpoint/snapshot_reader.hpp"
#include "ddp/checkpoint/snapshot_writer.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/sampler_registry.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Carries a trainer and its extras from one generation of an elastic job to the next. It decides
/// when the state is copied, and its `SnapshotHistory` keeps the copies.
///
/// Between two steps, a program ends one iteration of its loop and begins the next. After a
/// regrouping it runs its set-up, and then only the second part. So the buffers, counters and
/// extras are copied at each commit, and again when the next step begins. The program restarts from
/// the commit, and when it reaches that step, the second copy is replayed.
///
/// If each rank has the whole state, its update is atomic. A snapshot is then needed only before
/// something else writes the tensors, and when this object ends. Otherwise a lost rank would take
/// its share along, so each of those copies becomes a snapshot at once, and goes to other ranks.
class Snapshotter final : public StateListener {
 public:
  /// Collective. Restores the state from before a regrouping. `state` must outlive it.
  explicit Snapshotter(const StateDict& state)
      : state_{&state},
        supervisor_{&supervisor_of(*state.world)},
        elastic_{supervisor_->elastic()} {
    const std::size_t slot = elastic_->snapshotters_made++;
    if (elastic_->snapshots.size() == slot) elastic_->snapshots.emplace_back();
    steps_reached_ = &elastic_->snapshots[slot].steps_reached;
    *steps_reached_ = state.world->max(steps_reached_->load());
    if (state.hooks->listener != nullptr)
      throw_error("a trainer can have only one ddp::LiveState or resumed ddp::Checkpoints");

    std::optional<SnapshotId> found;
    if (is_on_all_ranks())
      found = reader_.emplace(*supervisor_, *elastic_->exchange, slot).id(state.layout.part);
    // The parts of split tensors fit only a tensor group of the same size.
    was_restored_ = found && found->tensor_ranks == state.layout.tensor_ranks;
    const StateSurvey survey = attach();
    if (is_on_all_ranks())
      history_.emplace(state, survey, slot, was_restored_ ? found : std::nullopt);
    if (history_ && !history_->is_possible()) history_.reset();
    if (was_restored_) supervisor_->guard([&] { restore(found.value_or(SnapshotId{})); });
    if (!is_pending_) reader_.reset();
    state.hooks->listener = this;
  }

  Snapshotter(const Snapshotter&) = delete;
  Snapshotter& operator=(const Snapshotter&) = delete;

  /// The trainer is about to go, and only the end of the scope tells when. The rank's function may
  /// be leaving by `Regrouped`, or returning while a peer can still be lost. A failure is only a
  /// warning, since another rank may have the state.
  ~Snapshotter() override {
    state_->hooks->listener = nullptr;
    const AbortState& abort_state = supervisor_->abort_state();
    try {
      if (!abort_state.is_aborted() || abort_state.is_regrouping())
        keep_changes(std::uncaught_exceptions() > 0, /*is_last=*/abort_state.is_regrouping());
    } catch (const std::exception& error) {
      warn(concat(supervisor_->name(), " cannot keep its state: ", error.what()));
    } catch (...) {  // NOLINT(bugprone-empty-catch): there is no message to report.
    }
  }

  /// Returns false for a trainer on a group, whose ranks a regrouping would mix with others.
  [[nodiscard]] bool is_on_all_ranks() const { return supervisor_ == &supervisor_->job(); }

  [[nodiscard]] bool was_restored() const { return was_restored_; }

  [[nodiscard]] bool is_replicated() const override {
    return history_ && history_->is_replicated();
  }

  [[nodiscard]] std::int64_t bytes_of_copies() const override {
    return history_ ? history_->bytes() : 0;
  }

  /// Makes the state as it is now the one from which the program restarts.
  void commit() { commit(SnapshotHistory::Cause::program); }

  void end_step() override {
    adoption_.reset();
    commit(SnapshotHistory::Cause::step);
    if (is_replicated() || !supervisor_->abort_state().is_aborted())
      *steps_reached_ = state_->steps();
  }

  void before_step(std::uint64_t trainer) override {
    if (is_pending_) supervisor_->guard([&] { replay(trainer); });
    if (!std::exchange(has_stepped_, true)) {
      report_lost_steps();
      *steps_reached_ = state_->steps();
      if (!history_ && state_->steps() == 0) elastic_->is_unsaved = true;
    }
    if (!has_committed_ || std::exchange(is_in_step_, true)) return;
    samplers().list_settings(committed_batches_, settings_);
    next_step_ = copy_rest(next_step_, Moment::next_step, [&](SnapshotWriter& writer) {
      writer.add(Moment::next_step, "trainer", bytes_of(trainer));
      writer.add(Moment::next_step, "samplers", std::as_bytes(std::span{settings_}));
    });
    is_as_restored_ = false;
    if (!is_replicated()) supervisor_->guard([&] { history().publish(commit_, &next_step_); });
  }

  void begin_rewrite(bool keeps_values) override {
    if (!keeps_values || !is_replicated() || adoption_) {
      keep_changes(/*may_be_cut_short=*/true);
      is_consistent_ = false;
    }
    ++rewrites_;
  }

  /// Commits, unless no step has been made: the program repeats its set-up after a regrouping.
  void end_rewrite(bool commits) override {
    awaits_commit_ = awaits_commit_ || commits;
    if (--rewrites_ > 0) return;
    is_consistent_ = true;
    if (std::exchange(awaits_commit_, false) && has_committed_)
      commit(SnapshotHistory::Cause::rewrite);
  }

 private:
  [[nodiscard]] SamplerRegistry& samplers() const {
    return supervisor_of(*state_->layout.data_group).samplers();
  }

  /// Requires `has_committed_`.
  SnapshotHistory& history() { return *history_; }  // NOLINT(*-unchecked-optional-access)
  /// Requires `was_restored_`, and after the constructor `is_pending_`.
  SnapshotReader& reader() { return *reader_; }  // NOLINT(*-unchecked-optional-access)

  /// Collective. Attaches this listener to every trainer.
  StateSurvey attach() {
    StateDict attaching = *state_;
    attaching.listener = link_;
    return run_on_all_ranks(*state_->world, {.name = "LiveState", .object = state_->object}, [&] {
      StateSurvey survey;
      attaching.for_each_entry(Traversal::attach, [&](const Entry& entry) {
        survey.add(entry);
        if (entry.distribution != Distribution::per_rank) return;
        throw_error(Quoted{entry.name},
                    " is in ddp::per_rank, which cannot outlive a rank in a job with 'min_ranks'");
      });
      return survey;
    });
  }

  void commit(SnapshotHistory::Cause cause) {
    if (!history_ || is_pending_) return;
    is_consistent_ = false;
    copy_commit();
    history_->advance(cause);  // NOLINT(*-optional-access): copying leaves the history engaged.
    is_consistent_ = true;
    is_as_restored_ = false;
    is_programs_commit_ = cause == SnapshotHistory::Cause::program;
    if (is_replicated()) return;
    defer_regrouping(*state_->world, [&] {
      supervisor_->guard([&] { history().publish(commit_, nullptr); });
      // Once a rank has left a step, each other rank has its snapshot, and cannot lose that step.
      if (is_programs_commit_) return;
      const std::array range =
          state_->world->max(std::array{history().commits(), -history().commits()});
      if (range[0] != -range[1])
        throw CommonError{
            "only some ranks have called commit() or after_step(); all must call them"};
    });
  }

  void copy_commit() {
    committed_batches_ = samplers().commit();
    commit_ = copy_rest(commit_, Moment::commit, [](SnapshotWriter& /*writer*/) {});
    has_committed_ = true;
    is_in_step_ = false;
  }

  /// Copies all but the trained tensors, into the memory of `last` if nothing else uses that.
  Snapshot copy_rest(Snapshot& last, Moment moment,
                     FunctionRef<void(SnapshotWriter&)> add_more) const {
    SnapshotBuffer buffer = std::exchange(last, {}).buffer;
    if (buffer.start.use_count() > 1) buffer = SnapshotBuffer::allocate(buffer.size);
    return SnapshotWriter::write(
        std::move(buffer), [](std::size_t bytes) { return SnapshotBuffer::allocate(bytes); },
        [&](SnapshotWriter& writer) {
          add_more(writer);
          state_->for_each_entry(Traversal::commit,
                                 [&](const Entry& entry) { writer.add(moment, entry); });
        });
  }

  /// Call it before the state is overwritten or destroyed. `is_last` says that nothing can write to
  /// the trainer any more, and `may_be_cut_short` that the program has more to do in its iteration.
  ///
  /// From a commit, the program would restart without that work and the changes so far. A state
  /// that has a fallback repeats a step instead, unless the program has chosen that commit.
  void keep_changes(bool may_be_cut_short, bool is_last = false) {
    if (adoption_ && !is_last) adoption_->separate();
    if (!has_committed_ || !is_consistent_ || is_as_restored_) return;
    if (is_replicated()) {
      is_in_step_ ? history().keep_begun(commit_, next_step_, is_last)
                  : history().keep_interrupted(commit_, find_change(), is_last);
    } else if (!is_in_step_ && ((may_be_cut_short && !is_programs_commit_) ||
                                !find_change().empty() || history().have_weights_changed())) {
      history().give_up_commit();
    }
  }

  /// Returns the name of an entry that differs from the commit, or an empty string.
  [[nodiscard]] std::string find_change() const {
    std::unordered_map<std::uint64_t, std::span<const std::byte>> committed;
    for (std::size_t i = 0; i < commit_.pieces.size(); ++i)
      committed.emplace(commit_.pieces[i].key, commit_.bytes[i]);
    std::string changed;
    state_->for_each_entry(Traversal::snapshot, [&](const Entry& entry) {
      const auto found = committed.find(key_of(Moment::commit, entry));
      if (found != committed.end() && changed.empty() && differs(entry, found->second))
        changed = entry.name;
    });
    return changed;
  }

  static bool differs(const Entry& entry, std::span<const std::byte> earlier) {
    Bytes now(entry.type.size_of(entry.slice.size));
    MemorySpace{}.copy({entry.slice.data, now.size()}, now.data(), entry.slice.space);
    return !entry.is_cursor && !std::equal(now.begin(), now.end(), earlier.begin(), earlier.end());
  }

  void adopt(SharedSnapshot snapshot) {
    SnapshotAdoption& adoption = adoption_.emplace(std::move(snapshot));
    state_->for_each_entry(Traversal::validate, [&](const Entry& entry) {
      entry.is_read_early ? reader().fill(Moment::commit, entry) : adoption.match(entry);
    });
    adoption.adopt();
  }

  void restore(const SnapshotId& id) {
    if (SharedSnapshot own = reader().find_borrower(); own && is_replicated())
      adopt(std::move(own));
    StateDict restored = *state_;
    restored.is_restored = true;
    restored.for_each_entry(Traversal::load,
                            [&](const Entry& entry) { reader().fill(Moment::commit, entry); });
    if (history_) copy_commit();
    is_as_restored_ = true;
    if (const auto settings = reader().read(Moment::next_step, "samplers")) {
      samplers().repeat_settings(decode<std::vector<std::int64_t>>(*settings));
      restored_weights_ = id.values + state_->checksum_of_calls();
      is_pending_ = true;
    }
    const auto changed = reader().read(Moment::commit, SnapshotHistory::changed_name);
    if (!changed || state_->world->rank() != 0) return;
    warn(concat("the ranks regrouped between two steps, so a change to ",
                Quoted{decode<std::string>(*changed)}, " is taken back; if it belonged to step ",
                state_->steps(), ", call commit() after it"));
  }

  /// Restores the state with which the step began before the regrouping. It does not if another
  /// trainer steps first this time, since the program is then at another place in its loop.
  void replay(std::uint64_t trainer) {
    const auto own = bytes_of(trainer);
    if (reader().read(Moment::next_step, "trainer") == Bytes{own.begin(), own.end()}) {
      const UnloggedCalls without_peers;
      if (reader().read(Moment::next_step, "samplers") == Bytes{}) warn_of_late_extra();
      StateDict replayed = *state_;
      replayed.keeps_tensors =
          state_->checksum_of_values() + state_->checksum_of_calls() == restored_weights_;
      replayed.for_each_entry(Traversal::replay,
                              [&](const Entry& entry) { reader().fill(Moment::next_step, entry); });
      is_in_step_ = true;  // The restored snapshot is that of this step.
    }
    is_pending_ = false;
    reader_.reset();
  }

  /// Without a sampler, an extra may choose the step's data. So this warns if one has changed.
  void warn_of_late_extra() {
    if (state_->world->rank() != 0) return;
    std::string changed;
    state_->for_each_entry(Traversal::snapshot, [&](const Entry& entry) {
      if (entry.section != Section::extras || !changed.empty()) return;
      const std::optional<Bytes> later = reader().read_whole(Moment::next_step, entry);
      if (later && differs(entry, *later)) changed = entry.name;
    });
    if (changed.empty()) return;
    warn(concat(Quoted{changed}, " changed after step ", state_->steps(),
                ", and gets that value back only as the next step begins; if it chooses that "
                "step's data, call commit() after changing it"));
  }

  /// Called at the first step, since the program may load a checkpoint of its own before that.
  void report_lost_steps() const {
    const std::int64_t steps = state_->steps();
    const std::int64_t lost = *steps_reached_ - steps;
    const bool is_unknown = std::exchange(elastic_->has_lost_all_that_ran, false) && !was_restored_;
    if (lost <= 0 && !is_unknown) return;
    // A state that is not replicated may have to take back its last step, which may be the first.
    if (steps == 0 && (lost > 1 || is_unknown || !history_ || is_replicated())) {
      throw CommonError{concat("all ", is_unknown ? "" : concat(lost, " "),
                               "steps are lost, since the ranks that are left do not "
                               "have the whole state, and there is no checkpoint yet")};
    }
    if (state_->world->rank() != 0) return;
    if (is_unknown)
      return tell(concat("only spares are left, so the job goes back to step ", steps));
    tell(concat("going back from step ", steps + lost, " to step ", steps, ", which loses ", lost,
                lost == 1 ? " step" : " steps"));
  }

  const StateDict* state_;
  Supervisor* supervisor_;
  ElasticContext* elastic_;
  std::atomic<std::int64_t>* steps_reached_ = nullptr;
  std::shared_ptr<StateListener* const> link_ = std::make_shared<StateListener* const>(this);
  std::optional<SnapshotHistory> history_;  // It is empty if no snapshot can outlive a rank.
  std::optional<SnapshotReader> reader_;
  std::optional<SnapshotAdoption> adoption_;  // It lasts until the first step has ended.

  // These two lack the trained tensors.
  Snapshot commit_;
  Snapshot next_step_;
  std::int64_t committed_batches_ = 0;
  std::vector<std::int64_t> settings_;
  std::uint64_t restored_weights_ = 0;
  int rewrites_ = 0;  // Those that have begun and not ended.

  bool was_restored_ = false;
  /// Whether a snapshot is to be replayed when the program reaches the step at which it was taken.
  bool is_pending_ = false;
  /// Whether the restored snapshot is still the one to restart from.
  bool is_as_restored_ = false;
  bool has_committed_ = false;
  bool is_programs_commit_ = false;
  bool has_stepped_ = false;
  /// Whether a step has begun since the commit.
  bool is_in_step_ = false;
  bool is_consistent_ = true;
  bool awaits_commit_ = false;
};

/// Collective. Returns null unless the job is elastic.
inline std::unique_ptr<Snapshotter> make_snapshotter_if_elastic(const StateDict& state) {
  if (supervisor_of(*state.world).elastic() == nullptr) return nullptr;
  return std::make_unique<Snapshotter>(state);
}

}  // namespace ddp::detail
