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
#include <utility>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/live/state_copy.hpp"
#include "ddp/checkpoint/state/commits.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/sampler_registry.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Carries a trainer and its extras from one generation of an elastic job to the next.
///
/// A commit copies only what changes before the next one: buffers, counters and extras. The trained
/// tensors change in an update alone, which is made whole or not at all, and is committed at once.
/// So they are copied only when the keeper ends, or before something else writes them.
///
/// Between two steps a program ends one round of its loop and begins the next. After a regrouping
/// it runs its set-up, and then only the second part. So the same things are also copied when the
/// next step begins. The program starts from the commit, and when it gets to that step, all is put
/// back as the step first found it.
class LiveKeeper final : public Keeper {
 public:
  /// Collective. Restores the latest commit that any rank has. `state` must outlive it.
  explicit LiveKeeper(const StateDict& state)
      : state_{&state}, elastic_{supervisor_of(*state.world).elastic()} {
    if (elastic_->snapshots.size() == elastic_->keepers_made) elastic_->snapshots.emplace_back();
    if (elastic_->steps_reached.size() == elastic_->keepers_made)
      elastic_->steps_reached.emplace_back();
    steps_reached_ = &elastic_->steps_reached[elastic_->keepers_made];
    kept_ = &elastic_->snapshots[elastic_->keepers_made++];
    survey();
    *steps_reached_ = state.world->max(steps_reached_->load());
    if (is_replicated_) {
      if (state.commits->keeper != nullptr)
        throw_error("a trainer can have only one ddp::LiveState or resumed ddp::Checkpoints");
      restore();
      state.commits->keeper = this;
    }
  }

  LiveKeeper(const LiveKeeper&) = delete;
  LiveKeeper& operator=(const LiveKeeper&) = delete;

  /// Even after a run that went well, since a rank may yet be lost before all have returned.
  ~LiveKeeper() override {
    if (!is_replicated_) return;
    state_->commits->keeper = nullptr;
    try {
      set_aside();
      if (is_whole_ && last_.commits > 0 && kept_->at_next_step.empty())
        kept_->changed_since = find_change(last_.entries);
    } catch (const std::exception& error) {
      warn(concat(supervisor_of(*state_->world).name(), " cannot keep its state: ", error.what()));
    } catch (...) {  // NOLINT(bugprone-empty-catch): it has nothing to say.
    }
  }

  /// Whether every rank has all of the state. If not, nothing is kept.
  [[nodiscard]] bool is_replicated() const { return is_replicated_; }
  [[nodiscard]] bool was_restored() const { return was_restored_; }

  void commit() override {
    if (has_stepped_) *steps_reached_ = state_->steps();
    if (!is_replicated_ || is_pending_) return;
    ++last_.commits;
    last_.at_next_step.clear();
    copy_the_rest();
  }

  void before_step(std::int32_t trainer) override {
    if (is_pending_) put_back(trainer);
    if (!std::exchange(has_stepped_, true)) {
      report_lost_steps();
      if (!is_replicated_ && state_->steps() == 0) elastic_->is_unsaved = true;
    }
    *steps_reached_ = state_->steps();
    if (last_.commits > 0 && last_.at_next_step.empty()) copy_at_step(trainer);
  }

  void begin_rewrite() override {
    set_aside();
    is_whole_ = false;
  }

  /// What comes before the first step is done again after a regrouping, and needs no commit.
  void end_rewrite() override {
    is_whole_ = true;
    if (last_.commits > 0) commit();
    if (!is_pending_) *kept_ = {};
  }

 private:
  using Positions = std::vector<SamplerRegistry::Position>;

  [[nodiscard]] SamplerRegistry& samplers() const {
    return supervisor_of(*state_->world).samplers();
  }

  [[nodiscard]] Call call() const { return {.name = "LiveState", .object = state_->object}; }

  void survey() {
    const Supervisor& supervisor = supervisor_of(*state_->world);
    is_replicated_ = run_on_all_ranks(*state_->world, call(), [&] {
      bool is_sharded = false;
      StateDict enrolled = *state_;
      enrolled.enrolling = link_;
      enrolled.walk(Walk::Purpose::enrol, [&](const Entry& entry) {
        is_sharded = is_sharded || entry.spread == Spread::sharded;
        if (entry.spread != Spread::per_rank) return;
        throw_error(Quoted{entry.name},
                    " is in ddp::per_rank, which cannot outlive a rank in a job with 'min_ranks'");
      });
      return !is_sharded && &supervisor == &supervisor.job();
    });
  }

  /// What this rank had stays until the new state is whole, in case of another loss.
  void restore() {
    World& world = *state_->world;
    const std::vector<std::int64_t> offers =
        world.all_gather(2 * kept_->commits + (kept_->at_next_step.empty() ? 0 : 1));
    const auto latest = std::max_element(offers.begin(), offers.end());
    if (*latest == 0) return;
    const auto source = static_cast<int>(latest - offers.begin());
    const auto sizes =
        world.broadcast(std::array{kept_->entries.size(), kept_->at_next_step.size()}, source);
    supervisor_of(world).guard([&] {
      ElasticSnapshot received{*latest / 2};
      ElasticSnapshot& whole = world.rank() == source ? *kept_ : received;
      whole.entries.resize(sizes[0]);
      whole.at_next_step.resize(sizes[1]);
      Host communicator{world};
      communicator.broadcast(whole.entries, source);
      communicator.broadcast(whole.at_next_step, source);
      if (world.rank() != source) *kept_ = std::move(received);
      fill_from_copy(*state_, Walk::Purpose::fill, index_of_copy(kept_->entries));
      copy_the_rest();
    });
    if (!kept_->changed_since.empty()) {
      warn(concat("the ranks regrouped between two steps, so a change to ",
                  Quoted{kept_->changed_since}, " is taken back; if it belonged to step ",
                  state_->steps(), ", call commit() after it"));
    }
    last_.commits = kept_->commits;
    is_pending_ = !kept_->at_next_step.empty();
    if (is_pending_) {
      samplers().repeat_batch_sizes(decode<Positions>(split_frames(kept_->at_next_step)[1]));
    } else {
      *kept_ = {};
    }
    was_restored_ = true;
  }

  /// If another trainer steps first this time, the program is at another place in its loop.
  void put_back(std::int32_t trainer) {
    if (read_as<std::int32_t>(split_frames(kept_->at_next_step).front()) == trainer) {
      CopyIndex latest = index_of_copy(kept_->at_next_step);
      latest.merge(index_of_copy(kept_->entries));
      const UnloggedCalls without_peers;
      if (split_frames(kept_->at_next_step)[1].empty()) warn_of_late_extra();
      fill_from_copy(*state_, Walk::Purpose::refill, latest);
    }
    is_pending_ = false;
    *kept_ = {};
  }

  /// No sampler has fed the step, so the program may have chosen its data by an extra.
  void warn_of_late_extra() const {
    const std::string changed = find_change(kept_->at_next_step, /*only_extras=*/true);
    if (changed.empty() || state_->world->rank() != 0) return;
    warn(concat(Quoted{changed}, " changed after step ", state_->steps(),
                ", and gets that value back only as the next step begins; if it chooses that "
                "step's data, call commit() after changing it"));
  }

  /// This waits for the first step, since the program may load a checkpoint of its own before that.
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

  /// Its first two frames name the trainer, and say which batches the samplers have dealt.
  void copy_at_step(std::int32_t trainer) {
    Bytes& copy = last_.at_next_step;
    samplers().list_positions(committed_batches_, positions_);
    for (const auto part : {bytes_of(trainer), std::as_bytes(std::span{positions_})})
      copy_bytes(part, add_frame(copy, part.size()));
    state_->walk(Walk::Purpose::commit, [&](const Entry& entry) { append_copy(entry, copy); });
  }

  /// Names something that differs from a copy. A sampler deals its batch again, as it should.
  [[nodiscard]] std::string find_change(const Bytes& earlier, bool only_extras = false) const {
    const auto committed = index_of_copy(earlier);
    std::string changed;
    state_->walk(Walk::Purpose::salvage, [&](const Entry& entry) {
      const auto found = committed.find(key_of(entry));
      if (found == committed.end() || !changed.empty() || entry.name.ends_with(".position") ||
          entry.name.ends_with(".epoch") || (only_extras && entry.section != Section::extras))
        return;
      Bytes copy;
      append_copy(entry, copy);
      const std::span<const std::byte> now = split_frames(copy).back();
      if (!std::equal(now.begin(), now.end(), found->second.begin(), found->second.end()))
        changed = entry.name;
    });
    return changed;
  }

  /// Completes the last commit with the trained tensors, where the next generation finds it.
  void set_aside() {
    if (last_.commits == 0 || !is_whole_ || is_pending_) return;
    std::size_t bytes = last_.entries.size();
    for_each_trained([&](const Entry& entry) { bytes += size_of_copy(entry); });
    ElasticSnapshot whole = last_;
    whole.entries.reserve(bytes);
    for_each_trained([&](const Entry& entry) { append_copy(entry, whole.entries); });
    *kept_ = std::move(whole);
  }

  void copy_the_rest() {
    is_whole_ = false;
    last_.entries.clear();
    committed_batches_ = samplers().batches();
    state_->walk(Walk::Purpose::commit,
                 [&](const Entry& entry) { append_copy(entry, last_.entries); });
    is_whole_ = true;
  }

  void for_each_trained(FunctionRef<void(const Entry&)> use) const {
    state_->walk(Walk::Purpose::salvage, [&](const Entry& entry) {
      if (entry.section != Section::extras && entry.spread == Spread::replicated) use(entry);
    });
  }

  const StateDict* state_;
  ElasticContext* elastic_;
  ElasticSnapshot* kept_ = nullptr;
  ElasticSnapshot last_;  // Without the trained tensors.
  std::int64_t committed_batches_ = 0;
  Positions positions_;
  std::atomic<std::int64_t>* steps_reached_ = nullptr;
  std::shared_ptr<Keeper* const> link_ = std::make_shared<Keeper* const>(this);
  /// Whether `kept_` waits for the program to get to the step at which it was taken.
  bool is_pending_ = false;
  bool has_stepped_ = false;
  bool is_replicated_ = false;
  bool is_whole_ = true;
  bool was_restored_ = false;
};

/// Collective. None unless the job is elastic.
inline std::unique_ptr<LiveKeeper> keep_if_elastic(const StateDict& state) {
  if (supervisor_of(*state.world).elastic() == nullptr) return nullptr;
  return std::make_unique<LiveKeeper>(state);
}

}  // namespace ddp::detail
