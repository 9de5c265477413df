#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/live/state_copy.hpp"
#include "ddp/checkpoint/state/commits.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/job_state.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/tenure.hpp"
#include "ddp/world/together.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Carries a trainer and its extras from one generation of an elastic job to the next.
///
/// A commit copies only what changes before the next one: buffers, counters and extras. The trained
/// tensors change in an update alone, which is made whole or not at all, and is committed at once.
/// So they are copied only when the keeper ends, or before something else writes them.
class LiveKeeper final : public Keeper {
 public:
  /// Collective. Restores the latest commit that any rank has. `state` must outlive it.
  explicit LiveKeeper(const JobState& state)
      : state_{&state}, tenure_{supervisor_of(*state.world).tenure()} {
    if (tenure_->keepsakes.size() == tenure_->keepers_made) tenure_->keepsakes.emplace_back();
    kept_ = &tenure_->keepsakes[tenure_->keepers_made++];
    survey();
    if (is_replicated_) {
      if (state.commits->keeper != nullptr)
        throw_error("a trainer can have only one ddp::LiveState or resumed ddp::Checkpoints");
      restore();
      state.commits->keeper = this;
    }
    ++tenure_->keepers_alive;
  }

  LiveKeeper(const LiveKeeper&) = delete;
  LiveKeeper& operator=(const LiveKeeper&) = delete;

  /// Even after a run that went well, since a rank may yet be lost before all have returned.
  ~LiveKeeper() override {
    --tenure_->keepers_alive;
    if (!is_replicated_) return;
    state_->commits->keeper = nullptr;
    try {
      set_aside();
    } catch (const std::exception& error) {
      warn(concat(supervisor_of(*state_->world).name(), " cannot keep its state: ", error.what()));
    } catch (...) {  // NOLINT(bugprone-empty-catch): it has nothing to say.
    }
  }

  /// Whether every rank has all of the state. If not, nothing is kept.
  [[nodiscard]] bool is_replicated() const { return is_replicated_; }
  [[nodiscard]] bool was_restored() const { return was_restored_; }

  void commit() override {
    if (!is_replicated_) return;
    ++last_.commits;
    copy_the_rest();
  }

  void begin_rewrite() override {
    set_aside();
    is_whole_ = false;
  }

  /// What comes before the first step is done again after a regrouping, and needs no commit.
  void end_rewrite() override {
    is_whole_ = true;
    if (last_.commits > 0) commit();
    *kept_ = {};
  }

 private:
  [[nodiscard]] Call call() const { return {.name = "LiveState", .object = state_->object}; }

  void survey() {
    const Supervisor& supervisor = supervisor_of(*state_->world);
    is_replicated_ = make_together(*state_->world, call(), [&] {
      bool is_sharded = false;
      state_->walk(Walk::Purpose::enrol, [&](const Entry& entry) {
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
    const std::vector<std::int64_t> offers = world.all_gather(kept_->commits);
    const auto latest = std::max_element(offers.begin(), offers.end());
    if (*latest == 0) return;
    const auto source = static_cast<int>(latest - offers.begin());
    const std::size_t bytes = world.broadcast(kept_->entries.size(), source);
    supervisor_of(world).guard([&] {
      Bytes received(world.rank() == source ? 0 : bytes);
      Host{world}.broadcast(world.rank() == source ? kept_->entries : received, source);
      if (world.rank() != source) *kept_ = {*latest, std::move(received)};
      fill_from_copy(*state_, kept_->entries);
      copy_the_rest();
    });
    last_.commits = std::exchange(*kept_, {}).commits;
    was_restored_ = true;
  }

  /// Completes the last commit with the trained tensors, where the next generation finds it.
  void set_aside() {
    if (last_.commits == 0 || !is_whole_) return;
    std::size_t bytes = last_.entries.size();
    for_each_trained([&](const Entry& entry) { bytes += size_of_copy(entry); });
    Keepsake whole = last_;
    whole.entries.reserve(bytes);
    for_each_trained([&](const Entry& entry) { append_copy(entry, whole.entries); });
    *kept_ = std::move(whole);
  }

  void copy_the_rest() {
    is_whole_ = false;
    last_.entries.clear();
    state_->walk(Walk::Purpose::commit,
                 [&](const Entry& entry) { append_copy(entry, last_.entries); });
    is_whole_ = true;
  }

  void for_each_trained(FunctionRef<void(const Entry&)> use) const {
    state_->walk(Walk::Purpose::salvage, [&](const Entry& entry) {
      if (entry.section != Section::extras && entry.spread == Spread::replicated) use(entry);
    });
  }

  const JobState* state_;
  Tenure* tenure_;
  Keepsake* kept_ = nullptr;
  Keepsake last_;  // Without the trained tensors.
  bool is_replicated_ = false;
  bool is_whole_ = true;
  bool was_restored_ = false;
};

/// Collective. None unless the job is elastic.
inline std::unique_ptr<LiveKeeper> keep_if_elastic(const JobState& state) {
  if (supervisor_of(*state.world).tenure() == nullptr) return nullptr;
  return std::make_unique<LiveKeeper>(state);
}

}  // namespace ddp::detail
