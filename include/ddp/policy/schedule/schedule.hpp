#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "ddp/policy/role.hpp"

namespace ddp {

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
