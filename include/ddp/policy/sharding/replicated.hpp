#pragma once

#include "ddp/policy/role.hpp"

namespace ddp {

/// Every rank holds all values, gradients and optimizer state, and makes the whole update.
struct Replicated {
  using Role = role::Sharding;
};

}  // namespace ddp
