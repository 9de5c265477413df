#pragma once

#include "ddp/count.hpp"
#include "ddp/half.hpp"
#include "ddp/policy/precision/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// For models of `float16`, with `float` master weights. `float` tensors may be mixed in. Small
/// gradients would vanish, so the loss is scaled, as by PyTorch's `GradScaler`.
struct Fp16 {
  using Role = role::Precision;
  using Value = float16;
  using Wire = float16;

  double initial_scale = 65'536;
  Count growth_interval = 2000;

  [[nodiscard]] LossScaling loss_scaling() const { return {initial_scale, growth_interval}; }
};

}  // namespace ddp
