#pragma once

#include <memory>
#include <utility>

#include "ddp/checkpoint/live/live_keeper.hpp"
#include "ddp/checkpoint/state/extras.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

/// Carries a trainer and its extras across the regroupings of a job with `min_ranks`, in memory. In
/// any other job it does nothing. What it keeps must outlive it.
///
/// Each step commits the state, as do a load, an import and `values_changed`.
class LiveState {
 public:
  /// Collective. After a regrouping, all ranks go back to the latest commit that any of them has.
  /// `extras` are as for `Trainer::save`.
  template <class AnyTrainer, class... Extras>
  explicit LiveState(AnyTrainer& trainer, Extras&&... extras)
      : state_{detail::StateAccess::state_of(trainer, std::forward<Extras>(extras)...)},
        keeper_{detail::keep_if_elastic(state_)} {
    detail::require_lasting<Extras...>();
    if (!keeper_ || keeper_->is_replicated()) return;
    throw detail::CommonError{
        "ddp::LiveState cannot keep a trainer that is sharded, or is on a part of the world, since "
        "a lost rank takes its share along; use ddp::Checkpoints"};
  }

  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;
  ~LiveState() = default;

  /// Whether the state came from before a regrouping. If not, training is at its start.
  [[nodiscard]] bool was_restored() const { return keeper_ && keeper_->was_restored(); }

  /// Commits what was done to the extras since the last step, which otherwise counts once the next
  /// step begins. Call it alike on all ranks.
  void commit() {
    if (keeper_) keeper_->commit();
  }

 private:
  detail::StateDict state_;
  std::unique_ptr<detail::LiveKeeper> keeper_;
};

}  // namespace ddp
