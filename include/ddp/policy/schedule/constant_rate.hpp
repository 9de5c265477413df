#pragma once

#include <cstdint>

#include "ddp/policy/role.hpp"

namespace ddp {

struct ConstantRate {
  using Role = role::Schedule;

  [[nodiscard]] static double factor(std::int64_t /*steps*/) { return 1; }
};

}  // namespace ddp
