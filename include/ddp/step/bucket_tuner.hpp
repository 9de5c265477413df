#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/scaling/link_probe.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/timeline.hpp"

namespace ddp::detail {

/// Measures when each gradient becomes ready in the first steps, for a bucket policy that learns.
class BucketTuner {
 public:
  /// Throws unless a bucket policy may learn for that many steps.
  static void validate(std::int64_t steps) {
    constexpr std::int64_t most = 1000;
    if (steps < 0 || steps > most)
      throw_error("a bucket policy can learn for 0 to ", most, " steps, not for ", steps);
  }

  explicit BucketTuner(std::int64_t steps) : steps_left_{steps} {}

  [[nodiscard]] bool is_done() const { return steps_left_ <= 0; }

  /// Times count from the start of the step's last closure. A gradient that was not announced is
  /// ready when that closure returns.
  void add(const StepRecord& record, std::size_t tensors) {
    const auto closure =
        std::find_if(record.events.rbegin(), record.events.rend(),
                     [](const StepEvent& event) { return event.kind == StepEvent::Kind::compute; });
    --steps_left_;
    ready_.resize(tensors);
    if (closure == record.events.rend()) return;
    for (std::vector<Seconds>& times : ready_) times.emplace_back(closure->end - closure->start);
    for (const StepRecord::Ready& ready : record.ready)
      ready_[ready.tensor].back() = ready.time - closure->start;
  }

  /// Collective. Times the link, and returns what the policy of the stage's first rank plans.
  [[nodiscard]] BucketPlan plan(const StepContext& context, const AnyPolicies& policies) const {
    World& world = *context.world;
    std::vector<double> medians;
    medians.reserve(ready_.size());
    for (const std::vector<Seconds>& times : ready_)
      medians.push_back(times.empty() ? 0 : median_of(times).count());
    medians = context.all_ranks->max(medians);

    GradientList gradients{context.table->tensors(), context.layout->formats()};
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < gradients.tensors.size(); ++i) {
      gradients.described[i].ready = Seconds{medians[gradients.tensors[i]]};
      bytes += static_cast<std::size_t>(gradients.described[i].wire_bytes);
    }
    const Memory scratch = context.queue->communicator().allocate(
        std::clamp(bytes, LinkProbe::least_bytes, LinkProbe::most_bytes));
    const auto all_reduce = [&](std::span<float> data) { context.queue->all_reduce_now(data); };
    const BucketContext measured{gradients.described,
                                 LinkProbe{world, scratch.as<float>(), all_reduce}.measure(),
                                 context.stage.shards_gradients};
    const bool is_planner = world.rank() == 0 && context.tensor_rank() == 0;
    const BucketPlan own =
        broadcast(world, is_planner && !gradients.tensors.empty() ? policies.plan_buckets(measured)
                                                                  : BucketPlan{});
    return context.tensor_group != nullptr ? broadcast(*context.tensor_group, own) : own;
  }

 private:
  static BucketPlan broadcast(World& world, const BucketPlan& own) {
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

  std::int64_t steps_left_;
  std::vector<std::vector<Seconds>> ready_;  // For each tensor, its time in each step.
};

}  // namespace ddp::detail
