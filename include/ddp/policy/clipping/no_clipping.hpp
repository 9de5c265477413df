#pragma once

#include <limits>

#include "ddp/policy/role.hpp"

namespace ddp {

struct NoClipping {
  using Role = role::Clipping;

  [[nodiscard]] static double max_norm() { return std::numeric_limits<double>::max(); }
};

}  // namespace ddp
