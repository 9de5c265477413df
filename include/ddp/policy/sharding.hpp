#pragma once

#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {
/// Every rank holds all values, gradients and optimizer state, and makes the whole update.
struct Replicated {
  using Role = role::Sharding;
  static constexpr bool shards_state = false;
  static constexpr bool shards_gradients = false;
  static constexpr bool shards_values = false;

  /// In an elastic job on a mesh, this many ranks keep each part of the model.
  Count copies = 2;
};

/// A rank holds the optimizer state and the master weights only for its shard, and updates only
/// that.
struct Zero1 {
  using Role = role::Sharding;
  static constexpr bool shards_state = true;
  static constexpr bool shards_gradients = false;
  static constexpr bool shards_values = false;

  /// In an elastic job, this many ranks keep each shard, on as many machines if there are enough.
  Count copies = 2;
  /// If set, a step may return while the other ranks' new values are still arriving, so that this
  /// overlaps the next forward pass. `Parameter::value`, libtorch's operations and the trainer's
  /// calls wait for them. Do not keep a span or a pointer across a step: it may show NaNs.
  bool overlap_gather = false;
};

/// Like `Zero1`, but a rank also keeps only its shard of the gradients. It needs `Parameter`s.
struct Zero2 {
  using Role = role::Sharding;
  static constexpr bool shards_state = true;
  static constexpr bool shards_gradients = true;
  static constexpr bool shards_values = false;

  /// See `Zero1::copies`.
  Count copies = 2;
  /// See `Zero1::overlap_gather`.
  bool overlap_gather = false;
};

/// Like `Zero2`, but the values are sharded too, and gathered while in use, as in PyTorch's FSDP.
struct Zero3 {
  using Role = role::Sharding;
  static constexpr bool shards_state = true;
  static constexpr bool shards_gradients = true;
  static constexpr bool shards_values = true;

  /// See `Zero1::copies`.
  Count copies = 2;
};

/// The stages of ZeRO (Rajbhandari et al., 2020), in which each rank owns an equal shard of every
/// bucket. A program cannot add one, since each changes how the step itself runs.
template <class P>
concept Sharding = detail::OneOf<P, Replicated, Zero1, Zero2, Zero3>;

template <class P>
struct detail::Requirements<role::Sharding, P> {
  static constexpr bool is_met = Sharding<P>;

  static void explain() {
    static_assert(never<P>, "ddp: the sharding must be ddp::Replicated, Zero1, Zero2 or Zero3.");
  }
};

}  // namespace ddp
