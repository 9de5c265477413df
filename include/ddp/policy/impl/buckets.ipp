#pragma once

#include <algorithm>
#include <numeric>
#include <ostream>
#include <tuple>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/buckets.hpp"

namespace ddp {
namespace detail {

DDP_DECL std::int64_t bucket_bytes(const SizedBuckets& policy, double total) {
  constexpr double least = 4 << 20;
  return policy.bytes.value_or(
      static_cast<std::int64_t>(std::clamp(total / 8, least, double{max_default_bucket_bytes})));
}

DDP_DECL BucketPlan fastest_plan(std::span<const BucketContext::Gradient> gradients,
                                 const ReductionCost& cost, double max_bytes) {
  std::vector<std::size_t> order(gradients.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::tie(gradients[a].ready, a) < std::tie(gradients[b].ready, b);
  });
  const auto size_of = [&](std::size_t i) { return static_cast<double>(gradients[i].wire_bytes); };

  // This plans from the last bucket back. Each takes as many gradients as still let it end in
  // time, since an earlier bucket would need just as long to carry them.
  const auto plan_for = [&](Seconds deadline) -> std::optional<BucketPlan> {
    BucketPlan plan;
    for (auto last = order.end(); last != order.begin();) {
      const Seconds ready = gradients[last[-1]].ready;
      auto first = last;
      double bytes = 0;
      for (; first != order.begin(); bytes += size_of(*--first)) {
        const double more = bytes + size_of(first[-1]);
        if (ready + cost.of(more) > deadline || (first != last && more > max_bytes)) break;
      }
      if (first == last) return std::nullopt;
      plan.emplace_back(first, last);
      deadline -= cost.of(bytes);
      last = first;
    }
    std::reverse(plan.begin(), plan.end());
    return plan;
  };

  // A binary search finds the earliest deadline that can be met.
  constexpr double tolerance = 1.005;
  Seconds missed{};
  Seconds met{};
  for (const std::size_t i : order) met = std::max(met, gradients[i].ready) + cost.of(size_of(i));
  for (int round = 0; round < 24; ++round) {
    const Seconds middle = (missed + met) / 2;
    (plan_for(middle) ? met : missed) = middle;
  }
  return plan_for(met * tolerance).value_or(BucketPlan{order});
}

/// A bucket that is planned to start just in time delays all later ones if it is late. So buckets
/// stay small, though not so small that the latency matters.
inline double max_bucket_bytes(const BucketContext& context, const ReductionCost& cost) {
  double total = 0;
  for (const BucketContext::Gradient& gradient : context.gradients)
    total += static_cast<double>(gradient.wire_bytes);
  const double bytes = std::max(100 * cost.latency.count() * cost.bandwidth, total / 16);
  return context.frees_buckets ? std::min(bytes, double{max_default_bucket_bytes}) : bytes;
}

}  // namespace detail

DDP_DECL BucketPlan SizedBuckets::plan(const BucketContext& context) const {
  std::int64_t total = 0;
  for (const BucketContext::Gradient& gradient : context.gradients) total += gradient.bytes;
  const Count size = detail::bucket_bytes(*this, static_cast<double>(total));
  if (size < 1 || first_bytes < 1) {
    detail::throw_error("bucket sizes must be at least 1, but bytes is ", size,
                        " and first_bytes is ", first_bytes);
  }
  BucketPlan buckets;
  std::int64_t room = 0;
  for (std::size_t i = 0; i < context.gradients.size(); ++i) {
    if (room <= 0) {
      room = buckets.empty() && first_bytes < size ? first_bytes : size;
      buckets.emplace_back();
    }
    buckets.back().push_back(i);
    room -= context.gradients[i].bytes;
  }
  return buckets;
}

DDP_DECL BucketPlan OneBucket::plan(const BucketContext& context) {
  std::vector<std::size_t> all(context.gradients.size());
  std::iota(all.begin(), all.end(), std::size_t{0});
  return {all};
}

DDP_DECL BucketPlan BucketPerTensor::plan(const BucketContext& context) {
  BucketPlan buckets;
  for (std::size_t i = 0; i < context.gradients.size(); ++i) buckets.push_back({i});
  return buckets;
}

DDP_DECL BucketPlan TunedBuckets::plan(const BucketContext& context) const {
  if (!context.cost) return SizedBuckets{}.plan(context);

  const ReductionCost& cost = *context.cost;
  BucketPlan buckets =
      detail::fastest_plan(context.gradients, cost, detail::max_bucket_bytes(context, cost));
  if (log != nullptr) {
    *log << detail::concat("ddp: a reduction takes ",
                           detail::Decimals{cost.latency.count() * 1e6, 0}, " us and moves ",
                           detail::Decimals{cost.bandwidth / 1e6, 1}, " MB/s; ",
                           context.gradients.size(), " gradients now travel in ", buckets.size(),
                           buckets.size() == 1 ? " bucket\n" : " buckets\n");
  }
  return buckets;
}

}  // namespace ddp
