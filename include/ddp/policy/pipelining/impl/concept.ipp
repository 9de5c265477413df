#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/pipelining/concept.hpp"

namespace ddp::detail {

/// Finds the faults of a pipeline's schedule by running it without any work.
class ScheduleCheck {
 public:
  explicit ScheduleCheck(const PipelineContext& context)
      : context_{context},
        states_(static_cast<std::size_t>(context.stages * context.micro_batches * kinds)) {}

  /// Throws unless the rank has each of its passes once, and no other.
  void list(int rank, std::span<const PipelineAction> actions) {
    bool has_weights = false;
    for (const PipelineAction& action : actions) {
      if (action.kind > Kind::weights) fail("has an action of an unknown kind");
      if (action.stage < 0 || action.stage >= context_.stages || action.micro_batch < 0 ||
          action.micro_batch >= context_.micro_batches)
        fail("has ", name_of(action), ", which does not exist");
      if (action.stage % context_.ranks != rank)
        fail("gives ", name_of(action), " to rank ", rank, ", which does not hold that stage");
      if (state_of(action) != State::missing) fail("repeats ", name_of(action));
      state_of(action) = State::listed;
      has_weights = has_weights || action.kind == Kind::weights;
    }
    for (int stage = rank; stage < context_.stages; stage += context_.ranks) {
      for (std::int64_t micro_batch = 0; micro_batch < context_.micro_batches; ++micro_batch) {
        require_listed({Kind::forward, stage, micro_batch});
        require_listed({Kind::backward, stage, micro_batch});
        if (has_weights) require_listed({Kind::weights, stage, micro_batch});
      }
    }
  }

  /// Throws unless each rank gets to the end of its actions.
  void run(std::vector<std::span<const PipelineAction>> rest) {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (std::span<const PipelineAction>& own : rest) {
        for (; !own.empty() && !awaited_by(own.front()); own = own.subspan(1)) {
          state_of(own.front()) = State::done;
          has_moved = true;
        }
      }
    }
    constexpr int most_named = 4;
    std::string waits;
    for (int named = 0; const std::span<const PipelineAction> own : rest) {
      if (const auto awaited = own.empty() ? std::nullopt : awaited_by(own.front());
          awaited && named++ < most_named)
        waits += concat(waits.empty() ? "" : "; ", name_of(own.front()), " waits for ",
                        name_of(*awaited));
    }
    if (!waits.empty()) fail("has a deadlock: ", waits);
  }

 private:
  using Kind = PipelineAction::Kind;
  enum class State : std::uint8_t { missing, listed, done };
  static constexpr int kinds = 3;

  static std::string name_of(const PipelineAction& action) {
    constexpr std::array names{"forward", "backward", "weights"};
    return concat("the ", names.at(static_cast<std::size_t>(action.kind)), " pass of micro-batch ",
                  action.micro_batch, " on stage ", action.stage);
  }

  [[noreturn]] void fail(const auto&... fault) const {
    throw_error("with ", context_.ranks, " pipeline ranks, ", context_.stages, " stages and ",
                context_.micro_batches, " micro-batches, the schedule ", fault...);
  }

  State& state_of(const PipelineAction& action) {
    return states_[static_cast<std::size_t>((action.micro_batch * context_.stages + action.stage) *
                                                kinds +
                                            static_cast<int>(action.kind))];
  }

  void require_listed(const PipelineAction& action) {
    if (state_of(action) == State::missing) fail("lacks ", name_of(action));
  }

  /// Returns a pass that must come before `action`, and is not done.
  std::optional<PipelineAction> awaited_by(const PipelineAction& action) {
    const auto unless_done = [&](Kind kind, int stage) -> std::optional<PipelineAction> {
      const PipelineAction other{kind, stage, action.micro_batch};
      if (stage < 0 || stage >= context_.stages || state_of(other) == State::done)
        return std::nullopt;
      return other;
    };
    if (action.kind == Kind::forward) return unless_done(Kind::forward, action.stage - 1);
    const bool is_backward = action.kind == Kind::backward;
    const auto own = unless_done(is_backward ? Kind::forward : Kind::backward, action.stage);
    return own ? own : unless_done(action.kind, action.stage + (is_backward ? 1 : context_.ranks));
  }

  PipelineContext context_;
  std::vector<State> states_;
};

DDP_DECL std::vector<std::vector<PipelineAction>> checked_schedule(ListActions list,
                                                                   PipelineContext context) {
  ScheduleCheck check{context};
  std::vector<std::vector<PipelineAction>> all;
  for (context.rank = 0; context.rank < context.ranks; ++context.rank)
    check.list(context.rank, all.emplace_back(list(context)));
  check.run({all.begin(), all.end()});
  return all;
}

}  // namespace ddp::detail
