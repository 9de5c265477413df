#pragma once

#include <type_traits>

#include "ddp/policy/sharding/concept.hpp"
#include "ddp/policy/sharding/stages.hpp"
#include "ddp/step/state/gathered_values.hpp"
#include "ddp/step/state/leases.hpp"
#include "ddp/step/state/lockstep.hpp"
#include "ddp/step/state/replicated_values.hpp"
#include "ddp/step/state/sharded_gradients.hpp"
#include "ddp/step/state/sharded_values.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/whole_gradients.hpp"

namespace ddp::detail {

/// How a stage keeps its values and its gradients.
template <Sharding S>
struct Stores {
  using Values = std::conditional_t<S::shards_state, GatheredValues, ReplicatedValues>;

  explicit Stores(const Site& site) : values{site}, gradients{site} {}

  Values values;
  WholeGradients gradients;
};

template <>
struct Stores<Zero2> {
  explicit Stores(const Site& site)
      : leases{site, /*cover_values=*/false}, values{site}, gradients{site, leases} {}

  Leases leases;
  GatheredValues values;
  ShardedGradients gradients;
};

template <>
struct Stores<Zero3> {
  explicit Stores(const Site& site)
      : leases{site, /*cover_values=*/true},
        values{site, leases},
        gradients{site, leases},
        lockstep{site, leases, values, gradients} {}

  Leases leases;
  ShardedValues values;
  ShardedGradients gradients;
  Lockstep lockstep;
};

}  // namespace ddp::detail
