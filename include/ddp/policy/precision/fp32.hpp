#pragma once

#include "ddp/policy/role.hpp"

namespace ddp {

/// For models of `float`: values, gradients and optimizer state all have 32 bits.
struct Fp32 {
  using Role = role::Precision;
  using Value = float;
  using Wire = float;
};

}  // namespace ddp
