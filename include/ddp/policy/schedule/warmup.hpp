#pragma once

#include <cstdint>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Raises the rate in equal parts, from 1/steps at the first update to 1 at update `steps`.
struct Warmup {
  using Role = role::Schedule;

  Count steps = 0;

  [[nodiscard]] double factor(std::int64_t done) const {
    if (steps < 0) detail::throw_error("a warm-up cannot last ", steps, " steps");
    return done < steps ? static_cast<double>(done + 1) / static_cast<double>(steps) : 1;
  }
};

}  // namespace ddp
