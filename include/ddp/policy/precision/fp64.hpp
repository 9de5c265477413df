#pragma once

#include "ddp/policy/role.hpp"

namespace ddp {

/// For models of `double`: values, gradients and optimizer state all have 64 bits.
struct Fp64 {
  using Role = role::Precision;
  using Value = double;
  using Wire = double;
};

}  // namespace ddp
