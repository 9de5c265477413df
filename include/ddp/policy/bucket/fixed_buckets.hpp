#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/bucket/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Closes a bucket once it holds `bytes` or more. A tensor is never split.
struct SizedBuckets {
  using Role = role::BucketPolicy;

  Count bytes = 25 << 20;
  /// A small first bucket starts the traffic early. It is never larger than the others.
  Count first_bytes = 1 << 20;

  [[nodiscard]] BucketPlan plan(const BucketContext& context) const {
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
};

/// All gradients in one message: the least latency, and no overlap.
struct OneBucket {
  using Role = role::BucketPolicy;

  [[nodiscard]] static BucketPlan plan(const BucketContext& context) {
    std::vector<std::size_t> all(context.gradients.size());
    std::iota(all.begin(), all.end(), std::size_t{0});
    return {all};
  }
};

/// A message for each gradient: the most overlap, and the most latency.
struct BucketPerTensor {
  using Role = role::BucketPolicy;

  [[nodiscard]] static BucketPlan plan(const BucketContext& context) {
    BucketPlan buckets;
    for (std::size_t i = 0; i < context.gradients.size(); ++i) buckets.push_back({i});
    return buckets;
  }
};

}  // namespace ddp
