#pragma once

#include "ddp/policy/buckets.hpp"
#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/optimizer/adam.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/policy/summation.hpp"

namespace ddp::detail {

/// For each role, the one of `Policies` that has it, or else the default.
template <class... Policies>
struct WithDefaults {
  template <class Role, class Default>
  using For = typename Select<Role, Policies..., Default>::type;

  using Communicator = For<role::Communicator, Host>;
  using BucketPolicy = For<role::BucketPolicy, SizedBuckets>;
  using Optimizer = For<role::Optimizer, AdamW>;
  using Precision = For<role::Precision, Fp32>;
  using Sharding = For<role::Sharding, Replicated>;
  using Clipping = For<role::Clipping, NoClipping>;
  using Schedule = For<role::Schedule, ConstantRate>;
  using Summation = For<role::Summation, Fastest>;
  using Observers = typename SelectAll<role::Observer, TypeList<>, Policies...>::type;

  /// But for the observers, in which ranks may differ.
  using All = TypeList<Communicator, BucketPolicy, Optimizer, Precision, Sharding, Clipping,
                       Schedule, Summation, Stream>;
};

}  // namespace ddp::detail
