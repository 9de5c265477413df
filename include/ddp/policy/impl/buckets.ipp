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

/// Implements `fastest_plan` as a binary search for the earliest deadline that can be met.
class BucketSearch {
 public:
  BucketSearch(std::span<const BucketContext::Gradient> gradients, const ReductionCost& cost,
              double max_bytes)
      : gradients_{gradients}, cost_{cost}, max_bytes_{max_bytes}, order_(gradients.size()) {
    std::iota(order_.begin(), order_.end(), std::size_t{0});
    std::sort(order_.begin(), order_.end(), [&](std::size_t a, std::size_t b) {
      return std::tie(gradients[a].ready, a) < std::tie(gradients[b].ready, b);
    });
  }

  [[nodiscard]] BucketPlan find() const {
    Seconds missed{};
    Seconds met{};
    for (const std::size_t i : order_)
      met = std::max(met, gradients_[i].ready) + cost_.of(bytes_of(i));
    for (int round = 0; round < rounds; ++round) {
      const Seconds middle = (missed + met) / 2;
      (plan_for(middle) ? met : missed) = middle;
    }
    return plan_for(met * tolerance).value_or(BucketPlan{order_});
  }

 private:
  static constexpr int rounds = 24;
  static constexpr double tolerance = 1.005;

  [[nodiscard]] double bytes_of(std::size_t gradient) const {
    return static_cast<double>(gradients_[gradient].wire_bytes);
  }

  /// Plans from the last bucket back. Each takes as many gradients as still let it end in time,
  /// since an earlier bucket would need just as long to carry them.
  [[nodiscard]] std::optional<BucketPlan> plan_for(Seconds deadline) const {
    BucketPlan plan;
    for (auto last = order_.end(); last != order_.begin();) {
      const Seconds ready = gradients_[last[-1]].ready;
      auto first = last;
      double bytes = 0;
      for (; first != order_.begin(); bytes += bytes_of(*--first)) {
        const double more = bytes + bytes_of(first[-1]);
        if (ready + cost_.of(more) > deadline || (first != last && more > max_bytes_)) break;
      }
      if (first == last) return std::nullopt;
      plan.emplace_back(first, last);
      deadline -= cost_.of(bytes);
      last = first;
    }
    std::reverse(plan.begin(), plan.end());
    return plan;
  }

  std::span<const BucketContext::Gradient> gradients_;
  ReductionCost cost_;
  double max_bytes_;
  std::vector<std::size_t> order_;
};

DDP_DECL BucketPlan fastest_plan(std::span<const BucketContext::Gradient> gradients, const ReductionCost& cost, double max_bytes) {
  return BucketSearch{gradients, cost, max_bytes}.find();
}

  /// A bucket that is planned to start just in time delays all later ones if it is late. So buckets
  /// stay small, though not so small that the latency matters.
  inline double max_bucket_bytes(const BucketContext& context, const ReductionCost& cost) {
    double total = 0;
    for (const BucketContext::Gradient& gradient : context.gradients)
      total += static_cast<double>(gradient.wire_bytes);
    const double bytes = std::max(100 * cost.latency.count() * cost.bandwidth, total / 16);
    return context.frees_buckets ? std::min(bytes, static_cast<double>(SizedBuckets{}.bytes))
                                 : bytes;
  }

}  // namespace detail

DDP_DECL BucketPlan SizedBuckets::plan(const BucketContext& context) const {
    if (bytes < 1 || first_bytes < 1) {
      detail::throw_error("bucket sizes must be at least 1, but bytes is ", bytes,
                          " and first_bytes is ", first_bytes);
    }
    BucketPlan buckets;
    std::int64_t room = 0;
    for (std::size_t i = 0; i < context.gradients.size(); ++i) {
      if (room <= 0) {
        room = buckets.empty() && first_bytes < bytes ? first_bytes : bytes;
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
    BucketPlan buckets = detail::fastest_plan(context.gradients, cost, detail::max_bucket_bytes(context, cost));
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
