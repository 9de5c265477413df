#include "tests/support/checks.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <limits>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/error.hpp"

namespace test {

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const ddp::Error& error) {
    return error.what();
  }
  return "no error";
}

void check_mentions(const std::string& message, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string::npos, "\"", message, "\" lacks \"", part,
                  "\"");
  }
}

double distance(const std::vector<double>& a, const std::vector<double>& b) {
  constexpr double far = std::numeric_limits<double>::infinity();
  double largest = a.size() == b.size() ? 0 : far;
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    const double difference = std::abs(a[i] - b[i]);
    largest = std::isnan(difference) ? far : std::max(largest, difference);
  }
  return largest;
}

}  // namespace test
