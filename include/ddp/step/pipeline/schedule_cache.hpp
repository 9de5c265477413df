#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "ddp/data/seed.hpp"
#include "ddp/policy/pipelining/concept.hpp"

namespace ddp::detail {

/// Keeps one rank's checked schedules for the numbers of micro-batches that it has lately seen.
class ScheduleCache {
 public:
  struct Schedule {
    std::vector<PipelineAction> actions;
    /// It covers the actions of all ranks.
    std::uint64_t fingerprint = 0;
  };

  /// The result is valid until the next call. Throws if the schedule has a fault.
  const Schedule& get(ListActions list, const PipelineContext& context) {
    constexpr std::size_t most_kept = 16;
    if (const auto known = kept_.find(context.micro_batches); known != kept_.end())
      return known->second;
    std::vector<std::vector<PipelineAction>> all = checked_schedule(list, context);
    std::uint64_t fingerprint = 0;
    for (const std::vector<PipelineAction>& actions : all) {
      for (const auto& [kind, stage, micro_batch] : actions)
        fingerprint = derive_seed(fingerprint, static_cast<int>(kind), stage, micro_batch);
    }
    if (kept_.size() == most_kept) kept_.clear();
    return kept_[context.micro_batches] = {std::move(all[static_cast<std::size_t>(context.rank)]),
                                           fingerprint};
  }

 private:
  std::map<std::int64_t, Schedule> kept_;
};

}  // namespace ddp::detail
