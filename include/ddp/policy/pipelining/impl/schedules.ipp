#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/policy/pipelining/concept.hpp"
#include "ddp/policy/pipelining/schedules.hpp"

namespace ddp {
namespace detail {

/// Returns a schedule in which a rank's backward passes follow its forward passes at a distance of
/// `lead`, and its `weights` passes, if any, follow those at a distance of `lag`.
///
/// The micro-batches go through the rank's stages in groups of one for each rank. The last group is
/// filled up with micro-batches that are then left out, which cannot make a rank wait longer.
inline std::vector<PipelineAction> alternate_passes(const PipelineContext& context,
                                                    std::int64_t lead,
                                                    std::optional<std::int64_t> lag) {
  using Kind = PipelineAction::Kind;
  const int own_stages = context.stages / context.ranks;
  const std::int64_t passes =
      round_up<std::int64_t>(context.micro_batches, context.ranks) * own_stages;
  std::vector<PipelineAction> actions;
  const auto add = [&](Kind kind, std::int64_t number) {
    if (number < 0 || number >= passes) return;
    const std::int64_t micro_batch =
        number / context.stages * context.ranks + number % context.ranks;
    const auto turn = static_cast<int>(number % context.stages / context.ranks);
    const int own = kind == Kind::forward ? turn : own_stages - 1 - turn;
    if (micro_batch < context.micro_batches)
      actions.push_back({kind, own * context.ranks + context.rank, micro_batch});
  };
  for (std::int64_t number = 0; number < passes + lead + lag.value_or(0); ++number) {
    add(Kind::forward, number);
    add(Kind::backward, number - lead);
    if (lag) add(Kind::weights, number - lead - *lag);
  }
  return actions;
}

}  // namespace detail

DDP_DECL std::vector<PipelineAction> OneForwardOneBackward::actions(
    const PipelineContext& context) {
  // When stages are interleaved, a second pass for each later rank leaves time for the transfers.
  const int for_each_later_rank = context.stages > context.ranks ? 2 : 1;
  return detail::alternate_passes(
      context,
      context.stages - context.ranks + for_each_later_rank * (context.ranks - 1 - context.rank),
      std::nullopt);
}

DDP_DECL std::vector<PipelineAction> ZeroBubble::actions(const PipelineContext& context) {
  return detail::alternate_passes(context, context.stages - 1 - context.rank, context.rank);
}

}  // namespace ddp
