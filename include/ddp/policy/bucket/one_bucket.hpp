#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

#include "ddp/policy/bucket/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// All gradients in one message: the least latency, and no overlap.
struct OneBucket {
  using Role = role::BucketPolicy;

  [[nodiscard]] static BucketPlan plan(const BucketContext& context) {
    std::vector<std::size_t> all(context.gradients.size());
    std::iota(all.begin(), all.end(), std::size_t{0});
    return {all};
  }
};

}  // namespace ddp
