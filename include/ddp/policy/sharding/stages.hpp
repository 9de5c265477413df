/// The stages of ZeRO (Rajbhandari et al., 2020). Each rank owns an equal part of every bucket.
#pragma once

#include "ddp/policy/role.hpp"

namespace ddp {
namespace detail {

template <int Stage>
struct ShardingStage {
  using Role = role::Sharding;

  static constexpr bool shards_state = Stage >= 1;
  static constexpr bool shards_gradients = Stage >= 2;
  static constexpr bool shards_values = Stage >= 3;
};

}  // namespace detail

/// Every rank holds all values, gradients and optimizer state, and makes the whole update.
struct Replicated : detail::ShardingStage<0> {};

/// A rank holds the optimizer's state and the master weights of its part, and updates only that.
struct Zero1 : detail::ShardingStage<1> {};

/// And of the gradients it keeps only its part. It needs `Parameter`s.
struct Zero2 : detail::ShardingStage<2> {};

/// And of the values too, which are gathered for as long as they are in use: PyTorch's FSDP.
struct Zero3 : detail::ShardingStage<3> {};

}  // namespace ddp
