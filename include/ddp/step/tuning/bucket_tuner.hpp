#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/scaling/link_probe.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backend/timeline.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/setup/blueprint.hpp"
#include "ddp/step/setup/gradients.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/tuning/hand_over.hpp"
#include "ddp/step/tuning/ready_times.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Collective. Rank 0's plan.
inline BucketPlan broadcast_plan(World& world, const BucketPlan& own) {
  std::vector<std::size_t> sizes;
  std::vector<std::size_t> members;
  for (const std::vector<std::size_t>& bucket : own) {
    sizes.push_back(bucket.size());
    members.insert(members.end(), bucket.begin(), bucket.end());
  }
  members = world.broadcast(members);

  BucketPlan plan;
  std::span<const std::size_t> rest = members;
  for (const std::size_t size : world.broadcast(sizes)) {
    plan.emplace_back(rest.first(size).begin(), rest.first(size).end());
    rest = rest.subspan(size);
  }
  return plan;
}

/// A trainer's bucket policy, and what is learnt for it in the first steps.
template <BucketPolicy Policy>
class BucketTuner {
 public:
  static constexpr bool can_learn = LearningBucketPolicy<Policy>;
  static constexpr std::int64_t max_steps = 1000;

  explicit BucketTuner(Policy policy) : policy_{std::move(policy)} {}

  [[nodiscard]] BucketPlan first_plan(const Gradients& gradients) const {
    if constexpr (can_learn) {
      if (const std::int64_t steps = policy_.learning_steps(); steps < 0 || steps > max_steps)
        throw_error("a bucket policy can learn for 0 to ", max_steps, " steps, not for ", steps);
    }
    return policy_.plan(BucketContext{gradients.described});
  }

  /// One rank has nothing to gain.
  [[nodiscard]] bool is_learning(const World& world) const {
    if constexpr (can_learn) {
      return world.size() > 1 && ready_.steps() < policy_.learning_steps();
    } else {
      return false;
    }
  }

  /// Collective, after each step. After the last that it learns from, the replica moves to the
  /// buckets that the policy then plans. Returns whether it has, which leaves a rewrite to be
  /// ended.
  template <Sharding S>
  bool learn(const StepRecord& record, World& world, Backend& backend, Blueprint& blueprint,
             std::unique_ptr<Replica<S>>& replica, const StateHooks& commits) {
    if (!is_learning(world)) return false;
    ParameterTable& layout = blueprint.layout;
    ready_.add(record, layout.tensors().size());
    if (is_learning(world)) return false;

    layout.require_unmoved();
    std::unique_ptr<const Placement> next =
        blueprint.place(second_plan(world, backend, blueprint.gradients(), S::shards_gradients));
    if (next->describe(layout.tensors()) == blueprint.placement->describe(layout.tensors()))
      return false;

    commits.begin_rewrite();
    replica = hand_over(*replica, layout, *next);
    blueprint.placement = std::move(next);
    backend.begin_next_layout();
    return true;
  }

 private:
  /// Collective. Measures the link, and has rank 0's policy plan with all that is known.
  [[nodiscard]] BucketPlan second_plan(World& world, Backend& backend, Gradients gradients,
                                       bool frees_buckets) const {
    const std::vector<double> ready = world.max(ready_.medians());
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < gradients.tensors.size(); ++i) {
      gradients.described[i].ready = Seconds{ready[gradients.tensors[i]]};
      bytes += static_cast<std::size_t>(gradients.described[i].wire_bytes);
    }

    const Memory room =
        backend.allocate_shared(std::clamp(bytes, LinkProbe::least_bytes, LinkProbe::most_bytes));
    const auto all_reduce = [&](std::span<float> data) { backend.all_reduce_now(data); };
    const BucketContext context{gradients.described,
                                LinkProbe{world, room.as<float>(), all_reduce}.measure(),
                                frees_buckets};
    return broadcast_plan(world,
                          world.rank() == 0 ? BucketPlan{policy_.plan(context)} : BucketPlan{});
  }

  Policy policy_;
  ReadyTimes ready_;
};

}  // namespace ddp::detail
