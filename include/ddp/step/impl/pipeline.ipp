/// How a `TrainerCore` runs a pipeline.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "ddp/policy/pipelining/schedules.hpp"
#include "ddp/step/pipeline/pipeline.hpp"
#include "ddp/step/pipeline/schedule_cache.hpp"
#include "ddp/step/trainer_core.hpp"

namespace ddp::detail {

DDP_DECL bool TrainerCore::run_pipeline(std::int64_t micro_batches, ForwardFunction forward) {
  require_unreduced();
  if (!training_schedules_) training_schedules_ = std::make_shared<ScheduleCache>();
  const std::int64_t earlier = state_->closures();
  bool has_run_last = false;
  record_exchanges([&] {
    has_run_last = PipelineRun{*replica_, micro_batches, forward}.train(
        *training_schedules_,
        [&](const PipelineContext& context) { return policies_->actions(context); }, *state_,
        [&](std::int64_t micro_batch, int stage) { return seed_of(earlier + micro_batch, stage); });
  });
  return has_run_last;
}

DDP_DECL Loss TrainerCore::evaluate(std::int64_t micro_batches, ForwardFunction forward) {
  if (!evaluation_schedules_) evaluation_schedules_ = std::make_shared<ScheduleCache>();
  std::array<double, 2> sums{};
  evaluate_with([&](ValueGatherer* gatherer) {
    const Loss own = PipelineRun{*replica_, micro_batches, forward}.evaluate(
        *evaluation_schedules_,
        [](const PipelineContext& context) { return OneForwardOneBackward::actions(context); },
        gatherer);
    if (replica_->context().tensor_rank() == 0) sums = {own.sum, own.count};
  });
  supervisor_->guard([&] { sum_in_place(*world_, "evaluate", sums); });
  return {sums[0], sums[1]};
}

}  // namespace ddp::detail
