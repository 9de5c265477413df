#pragma once

#include <memory>
#include <utility>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/detail/annotations.hpp"

namespace ddp {

namespace detail {
class Snapshotter;
}  // namespace detail

/// Carries a trainer and its extras across the regroupings of a job with `min_ranks`, in memory. In
/// any other job it does nothing. The trainer and the extras must outlive it.
///
/// Each step commits the state, as do a load, an import and `values_changed`.
class LiveState {
 public:
  /// Collective. After a regrouping, all ranks go back to the latest commit that any of them has.
  /// `extras` are as for `Trainer::save`.
  template <class AnyTrainer, class... Extras>
  explicit LiveState(AnyTrainer& trainer, Extras&&... extras)
      : state_{detail::StateAccess::state_of(trainer, std::forward<Extras>(extras)...)} {
    detail::require_lasting<Extras...>();
    start();
  }

  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;
  ~LiveState() = default;

  /// Returns whether the state came from before a regrouping. If not, training is at its start.
  [[nodiscard]] DDP_DECL bool was_restored() const;

  /// Commits changes to the extras since the last step. Without this call, they are safe only once
  /// the next step begins. All ranks must call it at the same point.
  DDP_DECL void commit();

 private:
  DDP_DECL void start();

  detail::StateDict state_;
  std::shared_ptr<detail::Snapshotter> snapshotter_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/checkpoint/impl/live_state.ipp"
#endif
