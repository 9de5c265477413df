#pragma once

#include "ddp/policy/role.hpp"

namespace ddp {

/// Adds gradients in floating point, in the order that suits the communicator. The last bits of a
/// sum then depend on the number of ranks.
struct Fastest {
  using Role = role::Summation;
};

}  // namespace ddp
