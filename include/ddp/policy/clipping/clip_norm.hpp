#pragma once

#include <limits>

#include "ddp/policy/role.hpp"

namespace ddp {

struct NoClipping {
  using Role = role::Clipping;

  [[nodiscard]] static double max_norm() { return std::numeric_limits<double>::max(); }
};

/// Multiplies the mean gradient by min(1, max / (norm + 1e-6)), as PyTorch's `clip_grad_norm_`.
struct ClipNorm {
  using Role = role::Clipping;

  double max = 1;

  [[nodiscard]] double max_norm() const { return max; }
};

}  // namespace ddp
