#pragma once

#include <cmath>
#include <cstdint>

#include <ddp/ddp.hpp>

/// Update t has the rate lr / sqrt(t).
struct InverseRoot {
  using Role = ddp::role::Schedule;

  static double factor(std::int64_t steps) { return 1 / std::sqrt(static_cast<double>(steps + 1)); }
};
