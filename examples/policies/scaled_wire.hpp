#pragma once

#include <ddp/ddp.hpp>

/// For a `float` model: gradients travel as `float16`, scaled so that they fit its range.
struct ScaledWire {
  using Role = ddp::role::Precision;
  using Value = float;
  using Wire = ddp::float16;

  static ddp::LossScaling loss_scaling() { return {.initial_scale = 1024, .growth_interval = 200}; }
};
