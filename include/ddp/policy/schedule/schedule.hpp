#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

struct ConstantRate {
  using Role = role::Schedule;

  [[nodiscard]] static double factor(std::int64_t /*steps*/) { return 1; }
};

/// Raises the rate in equal parts, from 1/steps at the first update to 1 at update `steps`.
struct Warmup {
  using Role = role::Schedule;

  Count steps = 0;

  [[nodiscard]] double factor(std::int64_t done) const {
    if (steps < 0) detail::throw_error("a warm-up cannot last ", steps, " steps");
    return done < steps ? static_cast<double>(done + 1) / static_cast<double>(steps) : 1;
  }
};

/// Any function from the number of updates so far to a factor on the rate.
class Schedule {
 public:
  using Role = role::Schedule;

  explicit Schedule(std::function<double(std::int64_t)> factor) : factor_{std::move(factor)} {}

  [[nodiscard]] double factor(std::int64_t steps) const { return factor_(steps); }

 private:
  std::function<double(std::int64_t)> factor_;
};

}  // namespace ddp
