#pragma once

#include "ddp/count.hpp"
#include "ddp/half.hpp"
#include "ddp/policy/precision/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// For models of `float`: values, gradients and optimizer state all have 32 bits.
struct Fp32 {
  using Role = role::Precision;
  using Value = float;
  using Wire = float;
};

/// For models of `double`: values, gradients and optimizer state all have 64 bits.
struct Fp64 {
  using Role = role::Precision;
  using Value = double;
  using Wire = double;
};

/// For models of `bfloat16`, with `float` master weights. `float` tensors may be mixed in.
struct Bf16 {
  using Role = role::Precision;
  using Value = bfloat16;
  using Wire = bfloat16;
};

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

/// A precision whose gradients are reduced in another type: `WithWire<Bf16, float>` for finer sums,
/// or `WithWire<Fp32, bfloat16>` for half the traffic.
template <Precision Base, class T>
struct WithWire : Base {
  using Wire = T;
};

}  // namespace ddp
