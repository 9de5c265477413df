#pragma once

#include <cstddef>
#include <string_view>

#include <ddp/ddp.hpp>

/// A bucket for each layer: `blocks.3.weight` travels with `blocks.3.bias`.
struct ByLayer {
  using Role = ddp::role::BucketPolicy;

  static ddp::BucketPlan plan(const ddp::BucketContext& context) {
    const auto layer = [&](std::size_t i) {
      const std::string_view name = context.gradients[i].name;
      return name.substr(0, name.rfind('.'));
    };
    ddp::BucketPlan buckets;
    for (std::size_t i = 0; i < context.gradients.size(); ++i) {
      if (i == 0 || layer(i) != layer(i - 1)) buckets.emplace_back();
      buckets.back().push_back(i);
    }
    return buckets;
  }
};
