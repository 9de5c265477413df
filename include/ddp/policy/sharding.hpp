#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

/// The stages of ZeRO (Rajbhandari et al., 2020). Each rank owns an equal part of every bucket.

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

/// Says which rank holds what. The set is closed, since each is a way to run the step itself.
template <class P>
concept Sharding = detail::OneOf<P, Replicated, Zero1, Zero2, Zero3>;

template <>
struct detail::Requirements<role::Sharding> {
  template <class P>
  static constexpr bool is_met = Sharding<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: the sharding must be ddp::Replicated, Zero1, Zero2 or Zero3.");
  }
};

}  // namespace ddp
