#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include <ddp/detail/text.hpp>

namespace planner {

/// Formats a number with three significant digits, or with all digits before the point if there are
/// more.
inline std::string rounded(double number) {
  const int before_point = number > 0 ? static_cast<int>(std::floor(std::log10(number))) + 1 : 3;
  return ddp::detail::concat(ddp::detail::Decimals{number, std::clamp(3 - before_point, 0, 9)});
}

/// Formats a number like `rounded`, but in thousands, millions and so on, as in "7.50 B".
inline std::string abbreviated(double number) {
  for (const char* unit : {"", " k", " M", " B"}) {
    if (number < 999.5) return rounded(number) + unit;
    number /= 1000;
  }
  return rounded(number) + " T";
}

}  // namespace planner
