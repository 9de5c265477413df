#pragma once

#include "ddp/checkpoint/live_state.hpp"
#include "ddp/checkpoint/snapshotter.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

DDP_DECL bool LiveState::was_restored() const {
  return snapshotter_ && snapshotter_->was_restored();
}

DDP_DECL void LiveState::commit() {
  if (snapshotter_) snapshotter_->commit();
}

DDP_DECL void LiveState::start() {
  snapshotter_ = detail::make_snapshotter_if_elastic(state_);
  if (!snapshotter_ || snapshotter_->is_replicated()) return;
  throw detail::CommonError{
      "ddp::LiveState cannot keep a trainer that is sharded, is split over a mesh, or is on a part "
      "of the world, since a lost rank takes its share along; use ddp::Checkpoints"};
}

}  // namespace ddp
