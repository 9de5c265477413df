#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/cpu/cpu_backend.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/device/typed_backend.hpp"
#include "ddp/policy/optimizer/adam.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/rules.hpp"
#include "tests/support/simd_paths.hpp"

namespace {

using namespace ddp::detail;

constexpr std::array<std::int32_t, 1> first_row{};

using test::on_each_path;

/// The oracle: a number that goes through memory after each operation, so that no compiler flag
/// can change what IEEE 754 prescribes. Quotients and roots are rounded from `double`, as is exact.
template <class T>
struct Exact {
  T number = 0;

  Exact() = default;
  Exact(double x) : number{stored(static_cast<T>(stored(x)))} {}  // NOLINT(*-explicit-constructor)

  template <class U>
  static U stored(U x) {
    const volatile U memory = x;
    return memory;
  }
  [[nodiscard]] double wide() const { return stored<double>(stored(number)); }

  friend Exact operator+(Exact a, Exact b) { return stored(stored(a.number) + stored(b.number)); }
  friend Exact operator-(Exact a, Exact b) { return stored(stored(a.number) - stored(b.number)); }
  friend Exact operator*(Exact a, Exact b) { return stored(stored(a.number) * stored(b.number)); }
  friend Exact operator/(Exact a, Exact b) { return a.wide() / b.wide(); }
  friend Exact sqrt(Exact a) { return std::sqrt(a.wide()); }
  friend Exact operator-(Exact a) { return -a.wide(); }
  friend Exact abs(Exact a) { return std::abs(a.wide()); }
  friend bool operator<(Exact a, Exact b) { return a.wide() < b.wide(); }
  friend bool operator>(Exact a, Exact b) { return b < a; }
  friend Exact select(bool condition, Exact a, Exact b) { return condition ? a : b; }
  friend Exact min(Exact a, Exact b) { return b < a ? b : a; }
  friend Exact max(Exact a, Exact b) { return a < b ? b : a; }
  void operator+=(Exact other) { *this = *this + other; }
  void operator-=(Exact other) { *this = *this - other; }
  void operator*=(Exact other) { *this = *this * other; }
};

/// Every seventh is so small that its square is subnormal.
template <class T>
std::vector<T> gradients_for(std::int64_t step, std::size_t count) {
  std::vector<T> gradients = test::noise<T>(step, count);
  const T tiny = std::sqrt(std::numeric_limits<T>::min());
  for (std::size_t i = 0; i < count; i += 7) gradients[i] *= tiny;
  return gradients;
}

template <class T, class Optimizer>
void check_rule(const Optimizer& optimizer) {
  using Rule = RuleOf<Optimizer>;
  constexpr std::size_t size = 1003;
  constexpr std::size_t padded = 1008;
  on_each_path([&] {
    TypedBackend<CpuBackend, T, T> cpu{DeviceContext{}};
    std::vector<T> values = test::noise<T>(0, size);
    std::vector<T> state(Rule::states * padded);
    std::vector<T> expected_values = values;
    std::vector<T> expected_state = state;
    for (std::int64_t step = 1; step <= 5; ++step) {
      std::vector<T> gradients = gradients_for<T>(step, size);
      gradients.resize(padded);
      const auto coefficients = optimizer.coefficients({.step = step, .lr = 0.01});
      const Segment segment{values.data(), gradients.data(), size};
      const Segments segments{&segment, 1, 0, padded};
      double sum = 0;
      cpu.sum_squares(segments, data_type_of<T>(), &sum, Store::assign);
      cpu.decide(&sum, 3, 2, {coefficients, first_row});
      cpu.update(update_on_cpu<Rule, T, T>, {segments, state.data(), padded});

      const IeeeMode mode;
      const Exact<double> clip = 2 / (sqrt(Exact<double>{sum}) / 3 + 1e-6);
      const double factor = (clip / 3).number;
      REQUIRE(cpu.synchronize().grad_factor == factor);
      Exact<T> exact[Rule::coefficients];  // NOLINT(*-avoid-c-arrays)
      for (std::size_t k = 0; k < Rule::coefficients; ++k) exact[k] = coefficients.at(k);
      for (std::size_t i = 0; i < size; ++i) {
        typename Rule::template ElementOf<Exact<T>> element{
            expected_values[i], Exact<T>{gradients[i]} * factor, {}, exact};
        for (std::size_t k = 0; k < Rule::states; ++k)
          element.state[k] = expected_state[k * padded + i];
        Optimizer::update(element);
        expected_values[i] = element.value.number;
        for (std::size_t k = 0; k < Rule::states; ++k)
          expected_state[k * padded + i] = element.state[k].number;
      }
    }
    CHECK(test::same_bits(values, expected_values));
    CHECK(test::same_bits(std::span{state}.last(padded).first(size),
                          std::span{expected_state}.last(padded).first(size)));
  });
}

TEST_CASE_TEMPLATE("the fused update has IEEE 754's bits on every path", T, float, double) {
  check_rule<T>(ddp::AdamW{});
  check_rule<T>(test::EveryOperation{});
}

template <class T>
double squares_of(const std::vector<T>& elements) {
  const Segment segment{.source = elements.data(), .size = std::ssize(elements)};
  return sum_of_squares<T>({&segment, 1, 0, round_up(segment.size, granule)});
}

/// Term i goes to column i mod `width`, and then the columns are folded in halves.
Exact<double> sum_by_columns(std::span<const Exact<double>> terms, std::size_t width) {
  std::vector<Exact<double>> columns(width);
  for (std::size_t i = 0; i < terms.size(); ++i) columns[i % width] += terms[i];
  for (std::size_t half = width / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) columns[i] += columns[half + i];
  }
  return columns.front();
}

TEST_CASE_TEMPLATE("the sum of squares adds in one order on every path", T, float, double) {
  std::vector<T> elements = test::noise<T>(1, 70 * 8192 + 21);
  std::vector<Exact<double>> squares;
  for (T& x : elements) {
    x = (Exact<T>{1} / (Exact<T>{x} + 1.01)).number;
    squares.push_back(Exact<double>{x} * x);
  }
  std::vector<Exact<double>> tiles;
  for (std::span rest{squares}; !rest.empty();) {
    const std::span tile = rest.first(std::min<std::size_t>(rest.size(), 8192));
    tiles.push_back(sum_by_columns(tile, 512 / sizeof(T)));
    rest = rest.subspan(tile.size());
  }
  on_each_path([&] { CHECK(squares_of(elements) == sum_by_columns(tiles, 64).number); });
}

TEST_CASE("only a non-finite element stops an update") {
  on_each_path([] {
    std::vector<float> elements(32, std::numeric_limits<float>::max());
    CHECK(decide(squares_of(elements), {.count = 1, .max_norm = 1}).update);
    for (const std::uint32_t bits : {0x7f80'0000U, 0xff80'0000U, 0x7fc0'0000U}) {
      elements[21] = std::bit_cast<float>(bits);
      CHECK(!decide(squares_of(elements), {.count = 1, .max_norm = 1}).update);
    }
  });
}

TEST_CASE_TEMPLATE("every path rounds to the nearest integers, and notes those that are none", T,
                   float, double) {
  std::vector<T> numbers = test::noise<T>(1, 37);
  std::vector<Fixed> expected(48);
  for (std::size_t i = 0; i < numbers.size(); ++i)
    expected[i] = std::llrint(numbers[i] * 0x1p46) + std::llrint(numbers[i] * 0x1p14);
  on_each_path([&] {
    std::vector<Fixed> integers(48, 1);
    const Segments segments = Segments::of(integers.data(), numbers.data(), 37);
    ExactSum exact_sum;
    encode_sources<T, Store::assign>(segments, {0x1p46, &exact_sum});
    encode_sources<T, Store::add>(segments, {0x1p14, &exact_sum});
    CHECK(integers == expected);
    CHECK(exact_sum.close() == 0);

    const T kept = std::exchange(numbers[35], 2);
    encode_sources<T, Store::assign>(segments, {0x1p46, &exact_sum, 100});
    numbers[35] = kept;
    CHECK(!is_finite(exact_sum.close()));
    CHECK(exact_sum.last_overflow_place == 136);
  });
}

TEST_CASE("the squares of the largest integers add up without a wrap") {
  const std::vector<Fixed> integers(1024, std::numeric_limits<Fixed>::min());
  ExactSum exact_sum;
  add_squares(Segments::of(nullptr, integers.data(), 1024), exact_sum);
  CHECK(exact_sum.close() == 0x1p136);
}

TEST_CASE("zeroing, also past the cache, clears a run at any address and nothing beside it") {
  for (const std::int64_t size : {3, 9'000'001}) {
    std::vector<float> floats(static_cast<std::size_t>(size) + 7, 1);
    const std::array<Segment, 2> rows{
        {{.target = &floats[1], .size = 2}, {.target = &floats[5], .size = size}}};
    zero_targets({rows.data(), 2, 0, granule + size}, sizeof(float));
    CHECK(std::ranges::count(floats, 0) == size + 2);
    CHECK(floats[0] + floats[3] + floats[4] + floats.end()[-2] + floats.back() == 5);
  }
}

TEST_CASE("arrays are summed from first to last, up to the last element and no further") {
  on_each_path([] {
    std::array<std::vector<float>, 3> arrays;
    arrays[0].assign(21, 0x1p24F);
    arrays[1].assign(21, 1);
    arrays[2].assign(21, -0x1p24F);
    std::array<std::byte*, 3> starts{};
    for (std::size_t i = 0; i < 3; ++i)
      starts.at(i) = std::as_writable_bytes(std::span{arrays.at(i)}).data();
    sum_arrays<float>({starts, std::span{starts}.last(2), 20});
    std::vector<float> expected(20, 0);
    expected.push_back(1);
    CHECK(arrays[1] == expected);
    CHECK(arrays[2][19] == 0);
  });
}

TEST_CASE("a kernel leaves the caller's floating-point mode as it found it") {
  const auto half_of_least_normal = [] {
    return std::bit_cast<std::uint32_t>((Exact<float>{0x1p-126} * 0.5).number);
  };
  const std::uint32_t before = half_of_least_normal();
  CHECK(sum_of_squares<float>({}) == 0);
  CHECK(half_of_least_normal() == before);
}

}  // namespace
