#include "ddp/half.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/convert.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/halves.hpp"
#include "tests/support/simd_paths.hpp"

namespace {

/// Checks the elements' own conversion, and the SIMD one on every path.
template <class To, class From>
void check_conversion(const std::vector<From>& from, const std::vector<To>& expected) {
  CHECK(test::same_bits(std::vector<To>(from.begin(), from.end()), expected));
  test::on_each_path([&] {
    std::vector<To> to(from.size());
    ddp::convert(std::span{from}.first(3), std::span{to}.first(3));
    ddp::convert(std::span{from}.subspan(3), std::span{to}.subspan(3));
    CHECK(test::same_bits(to, expected));
  });
}

TEST_CASE_TEMPLATE("every value widens exactly", Half, ddp::bfloat16, ddp::float16) {
  std::vector<float> expected;
  for (unsigned bits = 0; bits <= test::infinity_bits<Half>; ++bits) {
    const float magnitude = bits < test::infinity_bits<Half>
                                ? static_cast<float>(test::magnitude_of<Half>(bits))
                                : std::numeric_limits<float>::infinity();
    expected.insert(expected.end(), {magnitude, -magnitude});
  }
  check_conversion(test::every_value<Half>(), expected);
}

TEST_CASE_TEMPLATE("narrowing rounds to nearest, and ties to even, at every value", Half,
                   ddp::bfloat16, ddp::float16) {
  std::vector<float> numbers;
  std::vector<Half> expected;
  for (const auto& [number, rounded] : test::rounding_cases<Half>()) {
    numbers.push_back(number);
    expected.push_back(rounded);
  }
  check_conversion(numbers, expected);
}

TEST_CASE_TEMPLATE("every NaN stays one, with the same bits on every path", Half, ddp::bfloat16,
                   ddp::float16) {
  const auto are_nans = [](const auto& numbers) {
    return std::ranges::all_of(numbers, [](float x) { return std::isnan(x); });
  };
  std::vector<Half> narrow;
  for (unsigned bits = test::infinity_bits<Half> + 1; bits < 0x8000; ++bits) {
    for (const unsigned sign : {0U, 0x8000U}) narrow.push_back(test::with_bits<Half>(bits | sign));
  }
  std::vector<float> wide(narrow.begin(), narrow.end());
  CHECK(are_nans(wide));
  check_conversion(narrow, wide);

  // Cutting the first would give an infinity, and rounding the second a zero.
  for (const std::uint32_t bits : {0x7f80'0001U, 0x7fff'ffffU})
    wide.push_back(std::bit_cast<float>(bits));
  narrow.assign(wide.begin(), wide.end());
  CHECK(are_nans(narrow));
  check_conversion(wide, narrow);
}

TEST_CASE("a 16-bit number computes as a float, and rounds when it is stored") {
  ddp::bfloat16 x = 256;
  CHECK(x + 1 == 257);
  x += 1;
  CHECK(float{x} == 256);
  x *= 3;
  CHECK(float{x} == 768);
}

TEST_CASE("arrays of unequal sizes are not converted") {
  std::vector<ddp::float16> to(2);
  test::check_mentions(test::error_of([&] { ddp::convert(std::vector<float>(3), to); }),
                       {"3 elements into 2"});
}

}  // namespace
