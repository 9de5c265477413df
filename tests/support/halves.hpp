/// The 16-bit formats by their definitions, without the library's conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "ddp/half.hpp"

namespace test {

template <class Half>
inline constexpr unsigned fraction_bits = std::same_as<Half, ddp::bfloat16> ? 7 : 10;

template <class Half>
inline constexpr unsigned infinity_bits = 0x7fffU >> fraction_bits<Half> << fraction_bits<Half>;

/// Returns the value of a bit pattern without a sign. The bits of infinity give the power of two at
/// which the range ends.
template <class Half>
double magnitude_of(unsigned bits) {
  constexpr int places = fraction_bits<Half>;
  constexpr int bias = (1 << (14 - places)) - 1;
  const auto exponent = static_cast<int>(bits >> places);
  const double fraction = bits % (1U << places) + (exponent > 0 ? 1U << places : 0);
  return std::ldexp(fraction, std::max(exponent, 1) - bias - places);
}

template <class Half>
Half with_bits(unsigned bits) {
  return std::bit_cast<Half>(static_cast<std::uint16_t>(bits));
}

/// Returns every value except the NaNs.
template <class Half>
std::vector<Half> every_value() {
  std::vector<Half> values;
  for (unsigned bits = 0; bits <= infinity_bits<Half>; ++bits) {
    for (const unsigned sign : {0U, 0x8000U}) values.push_back(with_bits<Half>(bits | sign));
  }
  return values;
}

/// Each finite value, the tie above it and the floats on both sides of that, with their roundings.
template <class Half>
std::vector<std::pair<float, Half>> rounding_cases() {
  std::vector<std::pair<float, Half>> cases;
  const auto add = [&](float number, unsigned bits) {
    cases.emplace_back(number, with_bits<Half>(bits));
    cases.emplace_back(-number, with_bits<Half>(bits | 0x8000U));
  };
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (unsigned bits = 0; bits < infinity_bits<Half>; ++bits) {
    const double value = magnitude_of<Half>(bits);
    const auto tie = static_cast<float>((value + magnitude_of<Half>(bits + 1)) / 2);
    add(static_cast<float>(value), bits);
    add(std::nextafter(tie, 0.0F), bits);
    add(tie, bits + bits % 2);
    add(std::nextafter(tie, infinity), bits + 1);
  }
  add(std::numeric_limits<float>::denorm_min(), 0);
  add(std::numeric_limits<float>::max(), infinity_bits<Half>);
  add(infinity, infinity_bits<Half>);
  return cases;
}

}  // namespace test
