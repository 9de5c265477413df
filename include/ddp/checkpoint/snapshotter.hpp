#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/sampler_registry.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

inline std::string key_of(const Entry& entry) {
  return concat(name_of(entry.section), " ", entry.name);
}

inline std::size_t size_of_copy(const Entry& entry) {
  return 2 * sizeof(std::uint64_t) + key_of(entry).size() + entry.type.size_of(entry.slice.size);
}

/// Appends two frames to `copy`: the entry's key and its elements. The entry must not be sharded.
inline void append_copy(const Entry& entry, Bytes& copy) {
  const auto append = [&](std::span<const std::byte> part, const MemorySpace& space) {
    MemorySpace{}.copy(part, add_frame(copy, part.size()), space);
  };
  const std::string key = key_of(entry);
  append(std::as_bytes(std::span{key}), {});
  append({entry.slice.data, entry.type.size_of(entry.slice.size)}, entry.slice.space);
}

/// Maps the key of each entry in a copy to its elements.
using CopyIndex = std::map<std::string, std::span<const std::byte>>;

inline CopyIndex index_of_copy(std::span<const std::byte> copy) {
  const std::vector<std::span<const std::byte>> frames = split_frames(copy);
  CopyIndex index;
  for (std::size_t i = 1; i < frames.size(); i += 2)
    index.emplace(decode<std::string>(frames[i - 1]), frames[i]);
  return index;
}

/// Writes a copy back into the state. It is collective, unless `traversal` is `replay`.
inline void fill_from_copy(const StateDict& state, Traversal traversal, const CopyIndex& index) {
  state.for_each_entry(traversal, [&](const Entry& entry) {
    const auto found = index.find(key_of(entry));
    if (found == index.end() && entry.is_optional) return;
    if (found == index.end() ||
        (!entry.resize && found->second.size() != entry.type.size_of(entry.slice.size))) {
      throw_error(Quoted{entry.name},
                  " was absent or had another size before the ranks regrouped; "
                  "the rank's function must build the same things each time");
    }
    std::byte* to =
        entry.resize ? (*entry.resize)(found->second.size() / entry.type.bytes) : entry.slice.data;
    entry.slice.space.copy(found->second, to, {});
  });
}

/// Carries a trainer and its extras from one generation of an elastic job to the next.
///
/// A commit copies only what may change before the next one: buffers, counters and extras. The
/// trained tensors change only in an update, which is atomic and is committed at once. So
/// `take_snapshot` adds them later: before something else writes them, and when this object ends.
///
/// Between two steps, a program ends one iteration of its loop and begins the next. After a
/// regrouping it runs its set-up, and then only the second part. So the same entries are copied
/// again when the next step begins. The program restarts from the commit, and when it reaches that
/// step, that copy is replayed.
class Snapshotter final : public StateListener {
 public:
  /// Collective. Restores the latest commit that any rank has. `state` must outlive it.
  explicit Snapshotter(const StateDict& state)
      : state_{&state}, elastic_{supervisor_of(*state.world).elastic()} {
    if (elastic_->snapshots.size() == elastic_->snapshotters_made)
      elastic_->snapshots.emplace_back();
    ElasticContext::SnapshotSlot& slot = elastic_->snapshots[elastic_->snapshotters_made++];
    snapshot_ = &slot.snapshot;
    steps_reached_ = &slot.steps_reached;
    attach();
    *steps_reached_ = state.world->max(steps_reached_->load());
    if (is_replicated_) {
      if (state.hooks->listener != nullptr)
        throw_error("a trainer can have only one ddp::LiveState or resumed ddp::Checkpoints");
      restore();
      state.hooks->listener = this;
    }
  }

  Snapshotter(const Snapshotter&) = delete;
  Snapshotter& operator=(const Snapshotter&) = delete;

  /// The trainer is about to go, and only the end of the scope tells when. The rank's function may
  /// be leaving by `Regrouped`, or returning while a peer can still be lost.
  ~Snapshotter() override { take_final_snapshot(); }

  /// Returns whether every rank has all of the state. If not, no snapshot is taken.
  [[nodiscard]] bool is_replicated() const { return is_replicated_; }
  [[nodiscard]] bool was_restored() const { return was_restored_; }

  void commit() override {
    if (has_stepped_) *steps_reached_ = state_->steps();
    if (!is_replicated_ || is_pending_) return;
    ++last_commit_.commits;
    last_commit_.at_next_step.clear();
    copy_untrained();
  }

  void before_step(std::int32_t trainer) override {
    if (is_pending_) replay(trainer);
    if (!std::exchange(has_stepped_, true)) {
      report_lost_steps();
      if (!is_replicated_ && state_->steps() == 0) elastic_->is_unsaved = true;
    }
    *steps_reached_ = state_->steps();
    if (last_commit_.commits > 0 && last_commit_.at_next_step.empty()) copy_at_step(trainer);
  }

  void begin_rewrite() override {
    take_snapshot();
    is_consistent_ = false;
  }

  /// Commits, unless no step has been made: the program repeats its set-up after a regrouping.
  void end_rewrite() override {
    is_consistent_ = true;
    if (last_commit_.commits > 0) commit();
    if (!is_pending_) *snapshot_ = {};
  }

 private:
  [[nodiscard]] SamplerRegistry& samplers() const {
    return supervisor_of(*state_->world).samplers();
  }

  /// Detaches from the trainer, and leaves the last commit to the next generation. A failure is
  /// only a warning, since another rank may have the state.
  void take_final_snapshot() noexcept {
    if (!is_replicated_) return;
    state_->hooks->listener = nullptr;
    try {
      take_snapshot();
      if (is_consistent_ && last_commit_.commits > 0 && snapshot_->at_next_step.empty())
        snapshot_->changed_since = find_change(last_commit_.entries);
    } catch (const std::exception& error) {
      warn(concat(supervisor_of(*state_->world).name(), " cannot keep its state: ", error.what()));
    } catch (...) {  // NOLINT(bugprone-empty-catch): there is no message to report.
    }
  }

  /// Collective. Attaches this listener to every trainer, and finds out whether any is sharded.
  void attach() {
    const Supervisor& supervisor = supervisor_of(*state_->world);
    const Call call{.name = "LiveState", .object = state_->object};
    is_replicated_ = run_on_all_ranks(*state_->world, call, [&] {
      bool is_sharded = false;
      StateDict attaching = *state_;
      attaching.listener = link_;
      attaching.for_each_entry(Traversal::attach, [&](const Entry& entry) {
        is_sharded = is_sharded || entry.distribution == Distribution::sharded ||
                     entry.tensor_ranks > 1 || entry.partition.is_split();
        if (entry.distribution != Distribution::per_rank) return;
        throw_error(Quoted{entry.name},
                    " is in ddp::per_rank, which cannot outlive a rank in a job with 'min_ranks'");
      });
      return !is_sharded && &supervisor == &supervisor.job();
    });
  }

  /// Loads the newest snapshot of any rank. A rank keeps its own until it has received all of that
  /// one, in case another rank is lost meanwhile.
  void restore() {
    World& world = *state_->world;
    const std::vector<std::int64_t> offers =
        world.all_gather(2 * snapshot_->commits + (snapshot_->at_next_step.empty() ? 0 : 1));
    const auto latest = std::max_element(offers.begin(), offers.end());
    if (*latest == 0) return;
    const auto source = static_cast<int>(latest - offers.begin());
    const auto sizes = world.broadcast(
        std::array{snapshot_->entries.size(), snapshot_->at_next_step.size()}, source);
    supervisor_of(world).guard([&] {
      ElasticSnapshot received{*latest / 2};
      ElasticSnapshot& snapshot = world.rank() == source ? *snapshot_ : received;
      snapshot.entries.resize(sizes[0]);
      snapshot.at_next_step.resize(sizes[1]);
      Host communicator{world};
      communicator.broadcast(snapshot.entries, source);
      communicator.broadcast(snapshot.at_next_step, source);
      if (world.rank() != source) *snapshot_ = std::move(received);
      fill_from_copy(*state_, Traversal::load, index_of_copy(snapshot_->entries));
      copy_untrained();
    });
    if (!snapshot_->changed_since.empty()) {
      warn(concat("the ranks regrouped between two steps, so a change to ",
                  Quoted{snapshot_->changed_since}, " is taken back; if it belonged to step ",
                  state_->steps(), ", call commit() after it"));
    }
    last_commit_.commits = snapshot_->commits;
    is_pending_ = !snapshot_->at_next_step.empty();
    if (is_pending_) {
      samplers().repeat_settings(
          decode<std::vector<std::int64_t>>(split_frames(snapshot_->at_next_step)[1]));
    } else {
      *snapshot_ = {};
    }
    was_restored_ = true;
  }

  /// Restores the state with which the step began before the regrouping. It does not if another
  /// trainer steps first this time, since the program is then at another place in its loop.
  void replay(std::int32_t trainer) {
    if (read_as<std::int32_t>(split_frames(snapshot_->at_next_step).front()) == trainer) {
      CopyIndex latest = index_of_copy(snapshot_->at_next_step);
      latest.merge(index_of_copy(snapshot_->entries));
      const UnloggedCalls without_peers;
      if (split_frames(snapshot_->at_next_step)[1].empty()) warn_of_late_extra();
      fill_from_copy(*state_, Traversal::replay, latest);
    }
    is_pending_ = false;
    *snapshot_ = {};
  }

  /// Without a sampler, an extra may choose the step's data. So this warns if one has changed.
  void warn_of_late_extra() const {
    const std::string changed = find_change(snapshot_->at_next_step, /*only_extras=*/true);
    if (changed.empty() || state_->world->rank() != 0) return;
    warn(concat(Quoted{changed}, " changed after step ", state_->steps(),
                ", and gets that value back only as the next step begins; if it chooses that "
                "step's data, call commit() after changing it"));
  }

  /// Called at the first step, since the program may load a checkpoint of its own before that.
  void report_lost_steps() const {
    const std::int64_t steps = state_->steps();
    const std::int64_t lost = *steps_reached_ - steps;
    if (lost <= 0) return;
    if (steps == 0) {
      throw CommonError{concat("all ", lost,
                               " steps are lost, since the ranks that are left do not "
                               "have the whole state, and there is no checkpoint yet")};
    }
    if (state_->world->rank() == 0) {
      tell(concat("going back from step ", steps + lost, " to step ", steps, ", which loses ", lost,
                  lost == 1 ? " step" : " steps"));
    }
  }

  /// Copies the state as a step begins. Two frames with the trainer and the samplers come first.
  void copy_at_step(std::int32_t trainer) {
    Bytes& copy = last_commit_.at_next_step;
    samplers().list_settings(committed_batches_, settings_);
    for (const auto part : {bytes_of(trainer), std::as_bytes(std::span{settings_})})
      copy_bytes(part, add_frame(copy, part.size()));
    state_->for_each_entry(Traversal::commit,
                           [&](const Entry& entry) { append_copy(entry, copy); });
  }

  /// Returns the name of an entry that differs from the copy `earlier`, or an empty string.
  [[nodiscard]] std::string find_change(const Bytes& earlier, bool only_extras = false) const {
    const auto committed = index_of_copy(earlier);
    std::string changed;
    state_->for_each_entry(Traversal::snapshot, [&](const Entry& entry) {
      const auto found = committed.find(key_of(entry));
      if (found == committed.end() || !changed.empty() || entry.is_cursor ||
          (only_extras && entry.section != Section::extras))
        return;
      Bytes copy;
      append_copy(entry, copy);
      const std::span<const std::byte> now = split_frames(copy).back();
      if (!std::equal(now.begin(), now.end(), found->second.begin(), found->second.end()))
        changed = entry.name;
    });
    return changed;
  }

  /// Adds the trained tensors to the last commit, and stores it for the next generation.
  void take_snapshot() {
    if (last_commit_.commits == 0 || !is_consistent_ || is_pending_) return;
    std::size_t bytes = last_commit_.entries.size();
    for_each_trained([&](const Entry& entry) { bytes += size_of_copy(entry); });
    ElasticSnapshot snapshot = last_commit_;
    snapshot.entries.reserve(bytes);
    for_each_trained([&](const Entry& entry) { append_copy(entry, snapshot.entries); });
    *snapshot_ = std::move(snapshot);
  }

  /// Copies all but the trained tensors into the last commit.
  void copy_untrained() {
    is_consistent_ = false;
    last_commit_.entries.clear();
    committed_batches_ = samplers().commit();
    state_->for_each_entry(Traversal::commit,
                           [&](const Entry& entry) { append_copy(entry, last_commit_.entries); });
    is_consistent_ = true;
  }

  void for_each_trained(FunctionRef<void(const Entry&)> use) const {
    state_->for_each_entry(Traversal::snapshot, [&](const Entry& entry) {
      if (entry.section != Section::extras && entry.distribution == Distribution::replicated)
        use(entry);
    });
  }

  const StateDict* state_;
  ElasticContext* elastic_;
  ElasticSnapshot* snapshot_ = nullptr;
  ElasticSnapshot last_commit_;  // It lacks the trained tensors.
  std::int64_t committed_batches_ = 0;
  std::vector<std::int64_t> settings_;
  std::atomic<std::int64_t>* steps_reached_ = nullptr;
  std::shared_ptr<StateListener* const> link_ = std::make_shared<StateListener* const>(this);
  /// Whether `snapshot_` is to be replayed when the program reaches the step at which it was taken.
  bool is_pending_ = false;
  bool has_stepped_ = false;
  bool is_replicated_ = false;
  bool is_consistent_ = true;
  bool was_restored_ = false;
};

/// Collective. Returns null unless the job is elastic.
inline std::unique_ptr<Snapshotter> make_snapshotter_if_elastic(const StateDict& state) {
  if (supervisor_of(*state.world).elastic() == nullptr) return nullptr;
  return std::make_unique<Snapshotter>(state);
}

}  // namespace ddp::detail
