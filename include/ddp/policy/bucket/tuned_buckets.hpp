#pragma once

#include <algorithm>
#include <cstdint>
#include <ostream>

#include "ddp/count.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/policy/bucket/concept.hpp"
#include "ddp/policy/bucket/fastest_plan.hpp"
#include "ddp/policy/bucket/fixed_buckets.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Starts as `SizedBuckets`, learns when the gradients become ready and what the link can do, and
/// then takes the buckets with which the last one arrives soonest.
///
/// The trainer moves its `Parameter`s once more then, so earlier spans go stale. The buckets
/// follow from timing, so two runs have the same bits only with `Reproducible`.
struct TunedBuckets {
  using Role = role::BucketPolicy;

  /// How many steps it learns from. With 0 it keeps the first buckets.
  Count steps = 5;
  /// Where rank 0 writes a line on what it found. It may be null.
  std::ostream* log = nullptr;

  [[nodiscard]] std::int64_t learning_steps() const { return steps; }

  [[nodiscard]] BucketPlan plan(const BucketContext& context) const {
    if (!context.cost) return SizedBuckets{}.plan(context);

    const ReductionCost& cost = *context.cost;
    BucketPlan buckets = detail::FastestPlan{context.gradients, cost, limit(context, cost)}.find();
    if (log != nullptr) {
      *log << detail::concat("ddp: a reduction takes ",
                             detail::Decimals{cost.latency.count() * 1e6, 0}, " us and moves ",
                             detail::Decimals{cost.bandwidth / 1e6, 1}, " MB/s; ",
                             context.gradients.size(), " gradients now travel in ", buckets.size(),
                             buckets.size() == 1 ? " bucket\n" : " buckets\n");
    }
    return buckets;
  }

 private:
  /// A bucket that is planned to start just in time holds up all the rest if it is late. So it
  /// stays small, though not so small that the latency counts.
  static double limit(const BucketContext& context, const ReductionCost& cost) {
    double total = 0;
    for (const BucketContext::Gradient& gradient : context.gradients)
      total += static_cast<double>(gradient.wire_bytes);
    const double bytes = std::max(100 * cost.latency.count() * cost.bandwidth, total / 16);
    return context.frees_buckets ? std::min(bytes, static_cast<double>(SizedBuckets{}.bytes))
                                 : bytes;
  }
};

}  // namespace ddp
