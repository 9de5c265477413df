#pragma once

#include "ddp/half.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// For models of `bfloat16`, with `float` master weights. `float` tensors may be mixed in.
struct Bf16 {
  using Role = role::Precision;
  using Value = bfloat16;
  using Wire = bfloat16;
};

}  // namespace ddp
