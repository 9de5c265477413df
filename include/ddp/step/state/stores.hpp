#pragma once

#include <type_traits>

#include "ddp/policy/sharding.hpp"
#include "ddp/step/state/gathered_values.hpp"
#include "ddp/step/state/handles.hpp"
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
      : handles{site, /*cover_values=*/false}, values{site}, gradients{site, handles} {}

  ShardHandles handles;
  GatheredValues values;
  ShardedGradients gradients;
};

template <>
struct Stores<Zero3> {
  explicit Stores(const Site& site)
      : handles{site, /*cover_values=*/true},
        values{site, handles},
        gradients{site, handles},
        lockstep{site, handles, values, gradients} {}

  ShardHandles handles;
  ShardedValues values;
  ShardedGradients gradients;
  Lockstep lockstep;
};

}  // namespace ddp::detail
