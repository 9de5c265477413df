#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace test {

/// Seeded numbers in [-1, 1) with 16 significant bits, which tests/reference/generate.py also
/// makes.
template <class T = float>
std::vector<T> noise(std::int64_t stream, std::size_t count) {
  std::vector<T> values(count);
  for (std::uint32_t index = 0; T & value : values) {
    std::uint32_t x = static_cast<std::uint32_t>(stream) * 0x9e3779b1U + index++ * 0x85ebca6bU + 1;
    x = (x ^ (x >> 15U)) * 0x2c1b3c6dU;
    x = (x ^ (x >> 12U)) * 0x297a2d39U;
    value = static_cast<T>(static_cast<float>(x >> 16U) / 32768 - 1);
  }
  return values;
}

/// Seeded whole numbers in [-100, 100], whose sums are exact in any order.
template <class T = float>
std::vector<T> whole_noise(std::int64_t stream, std::size_t count) {
  std::vector<T> values;
  values.reserve(count);
  for (const float x : noise(stream, count))
    values.push_back(static_cast<T>(static_cast<int>(100 * x)));
  return values;
}

}  // namespace test
