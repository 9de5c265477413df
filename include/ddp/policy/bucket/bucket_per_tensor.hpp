#pragma once

#include <cstddef>

#include "ddp/policy/bucket/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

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
